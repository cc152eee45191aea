"""Durable jobs.

A *job* is one accepted request. A *run* is the work itself, which identical requests share: it is the cache entry, and
its id is that of the DBOS workflow that executes it. An *outbox task* is a call to another system, retried durably.

database     the tables, and DBOS's queues in the same database
files        inputs and results, in a folder or in S3
binding      ties a file store to one database
disk         private folders, and space reserved for a full disk
multipart    aborts the S3 uploads that a killed process left
job_store    submits, lists, cancels and deletes jobs
leases       a worker's exclusive right to write a run
runner       executes one run, from its lease to its stored results
outbox       callbacks and calls to MLflow
maintenance  heartbeats, takeover and expiry
worker       the DBOS application
"""
