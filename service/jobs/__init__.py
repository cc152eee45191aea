"""Durable jobs.

A *job* is one accepted request. A *run* is the work itself, which identical requests share: it is the cache, and its
id is that of the DBOS workflow that carries it out. An *errand* is a call to another system, retried durably.

database    the tables, and the queues beside them
files       inputs and results, in a folder or in S3
binding     keeps a store and a database from being used with any other
disk        private folders, and room reserved for a full disk
multipart   what a killed process had half sent to S3
fingerprint the software's part of the cache key
ledger      jobs: what the API does to them
runs        runs: what a worker does to them
runner      one run, from its claim to its stored results
keeper      heartbeats, takeover and expiry
worker      the DBOS application
"""
