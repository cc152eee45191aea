BEGIN TRANSACTION;
CREATE TABLE application_versions (
    version_id TEXT NOT NULL PRIMARY KEY,
    version_name TEXT NOT NULL UNIQUE,
    version_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL);
INSERT INTO "application_versions" VALUES('0cd43d75-dde3-4941-8b12-cdc2dff1cc28','1',1798209079000,1798209079000,'jax2tflite');
CREATE TABLE dbos_migrations (version INTEGER NOT NULL PRIMARY KEY);
INSERT INTO "dbos_migrations" VALUES(142);
CREATE TABLE "durable_object_state" (
    "application_name" TEXT NOT NULL,
    "object_name" TEXT NOT NULL,
    "object_id" TEXT NOT NULL,
    "key" TEXT NOT NULL,
    "value" TEXT NOT NULL,
    "serialization" TEXT,
    "updated_at" INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY ("application_name", "object_name", "object_id", "key")
);
CREATE TABLE "external_objects" (
    "object_key" TEXT NOT NULL,
    "store_id" TEXT NOT NULL,
    "workflow_uuid" TEXT NOT NULL,
    "created_at" INTEGER NOT NULL,
    PRIMARY KEY ("store_id", "object_key")
);
CREATE TABLE jax2tflite_jobs (
	number INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	run_id VARCHAR NOT NULL, 
	artifacts JSON NOT NULL, 
	cached BOOLEAN NOT NULL, 
	cancelled BOOLEAN NOT NULL, 
	errand JSON, 
	created_at DOUBLE NOT NULL, 
	finished_at DOUBLE, 
	PRIMARY KEY (number), 
	UNIQUE (id), 
	FOREIGN KEY(run_id) REFERENCES jax2tflite_runs (id)
);
INSERT INTO "jax2tflite_jobs" VALUES(1,'6b2e7e3a56b1b965ab3ff34ba9b95bbd','6b2e7e3acebb0b4794090db3fae67a6c','[]',0,0,'null',1.79820908288297605509e+09,1.79820908731248617169e+09);
INSERT INTO "jax2tflite_jobs" VALUES(2,'6b2e7e3fc397378690a1371decde2f2c','6b2e7e3fc8eaef690d58cd44fc3c7722','[]',0,0,'null',1.79820908792591643331e+09,NULL);
CREATE TABLE jax2tflite_runs (
	id VARCHAR NOT NULL, 
	"key" VARCHAR, 
	release VARCHAR NOT NULL, 
	task JSON NOT NULL, 
	status VARCHAR NOT NULL, 
	stage VARCHAR, 
	claim VARCHAR, 
	attempts INTEGER NOT NULL, 
	outcome JSON, 
	files JSON NOT NULL, 
	PRIMARY KEY (id), 
	UNIQUE ("key")
);
INSERT INTO "jax2tflite_runs" VALUES('6b2e7e3acebb0b4794090db3fae67a6c','c248a0e77e483ee546b8934afe0b5bd741e6117fa047cf500f50645d67c5349c','0.1.0','{"kind": "convert", "options": {"backend": "direct", "parity": "enforce", "numerics": "fast", "dims": null, "float64": "refuse", "target": "portable", "cpu_fallback": false, "quantize": "none", "quantize_io": "float", "quantize_skip": null, "min_snr": null, "min_top1": null, "format": "tflite", "c_name": null, "gradient": false, "metadata": null, "rtol": null, "atol": null}, "inputs": [{"part": "artifact", "filename": "", "path": "inputs/artifact-1"}]}','succeeded','check',NULL,1,'{"problem": null, "verdict": "pass", "summary": "The model matches JAX exactly on 2 generated samples and 2 runtimes.", "repeatable": true}','{"model": {"size": 1766, "sha256": "62d92f7a3218e08195634047de39170e679f283c5d6c80fc37c879b74b46fdb6"}, "report.json": {"size": 7786, "sha256": "11f5b2433414677ea608c7798866487599cd282b0882f1434bce45c3f7c5f092"}}');
INSERT INTO "jax2tflite_runs" VALUES('6b2e7e3fc8eaef690d58cd44fc3c7722','fced83267034cc5b5122ccf2fb07db7453cc1e73bdd59af6f772389cddae411c','0.1.0','{"kind": "convert", "options": {"backend": "direct", "parity": "off", "numerics": "fast", "dims": null, "float64": "refuse", "target": "portable", "cpu_fallback": false, "quantize": "none", "quantize_io": "float", "quantize_skip": null, "min_snr": null, "min_top1": null, "format": "tflite", "c_name": null, "gradient": false, "metadata": null, "rtol": null, "atol": null}, "inputs": [{"part": "artifact", "filename": "", "path": "inputs/artifact-1"}]}','running',NULL,'6b2e7e403f88b46dfedaaa4b172c5647',1,NULL,'{}');
CREATE TABLE jax2tflite_store (
	version INTEGER NOT NULL, 
	PRIMARY KEY (version)
);
INSERT INTO "jax2tflite_store" VALUES(1);
CREATE TABLE jax2tflite_workers (
	id VARCHAR NOT NULL, 
	beat_at DOUBLE NOT NULL, 
	protections JSON NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "jax2tflite_workers" VALUES('6b2e7e2f8005b9250af07cea242a07c2',1798209088.86116,'{"files": true, "network": true, "signals": true}');
CREATE TABLE notifications (
    message_uuid TEXT NOT NULL DEFAULT (hex(randomblob(16))) PRIMARY KEY,
    destination_uuid TEXT NOT NULL,
    topic TEXT,
    message TEXT NOT NULL,
    created_at_epoch_ms INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000), "serialization" TEXT DEFAULT NULL, "consumed" BOOLEAN NOT NULL DEFAULT FALSE, consumed_by_function_id INTEGER,
    FOREIGN KEY (destination_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE "operation_outputs" (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    function_name TEXT NOT NULL DEFAULT '',
    output TEXT,
    error TEXT,
    child_workflow_id TEXT,
    started_at_epoch_ms INTEGER,
    completed_at_epoch_ms INTEGER,
    serialization TEXT,
    application_name TEXT DEFAULT NULL,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY (workflow_uuid, function_id)
);
INSERT INTO "operation_outputs" VALUES('6b2e7e3acebb0b4794090db3fae67a6c',1,'run','null',NULL,NULL,1798209083622,1798209087498,'portable_json','jax2tflite',1798209087000);
CREATE TABLE queues (
    queue_id TEXT PRIMARY KEY DEFAULT (hex(randomblob(16))),
    name TEXT NOT NULL UNIQUE,
    concurrency INTEGER,
    worker_concurrency INTEGER,
    rate_limit_max INTEGER,
    rate_limit_period_sec REAL,
    priority_enabled BOOLEAN NOT NULL DEFAULT FALSE,
    partition_queue BOOLEAN NOT NULL DEFAULT FALSE,
    polling_interval_sec REAL NOT NULL DEFAULT 1.0,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL, "partition_concurrency" INTEGER DEFAULT NULL, "partition_worker_concurrency" INTEGER DEFAULT NULL, "partition_rate_limit_max" INTEGER DEFAULT NULL, "partition_rate_limit_period_sec" REAL DEFAULT NULL);
INSERT INTO "queues" VALUES('585C20F7A038007D214FF64641790507','runs',NULL,2,NULL,NULL,1,0,0.05,1798209079000,1798209079238,'jax2tflite',NULL,NULL,NULL,NULL);
INSERT INTO "queues" VALUES('041F5803CBEEECA75F43E4F832E36116','errands',NULL,8,NULL,NULL,1,0,0.25,1798209079000,1798209079485,'jax2tflite',NULL,NULL,NULL,NULL);
CREATE TABLE streams (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    "offset" INTEGER NOT NULL, function_id INTEGER NOT NULL DEFAULT 0, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key, "offset"),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_events (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_events_history (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, function_id, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid)
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_input (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    inputs TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_input" VALUES('6b2e7e3acebb0b4794090db3fae67a6c','{"namedArgs":{},"positionalArgs":["6b2e7e3acebb0b4794090db3fae67a6c"]}',1798209082000);
INSERT INTO "workflow_input" VALUES('6b2e7e3fc8eaef690d58cd44fc3c7722','{"namedArgs":{},"positionalArgs":["6b2e7e3fc8eaef690d58cd44fc3c7722"]}',1798209087000);
CREATE TABLE workflow_output (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    output TEXT,
    error TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_output" VALUES('6b2e7e3acebb0b4794090db3fae67a6c','null',NULL,1798209087000);
CREATE TABLE workflow_schedules (
    schedule_id TEXT PRIMARY KEY,
    schedule_name TEXT NOT NULL UNIQUE,
    workflow_name TEXT NOT NULL,
    workflow_class_name TEXT,
    schedule TEXT NOT NULL,
    status TEXT NOT NULL DEFAULT 'ACTIVE',
    context TEXT NOT NULL
, "last_fired_at" TEXT DEFAULT NULL, "automatic_backfill" BOOLEAN NOT NULL DEFAULT FALSE, "cron_timezone" TEXT DEFAULT NULL, "queue_name" TEXT DEFAULT NULL, "application_name" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL, "queue_partition_key" TEXT DEFAULT NULL);
CREATE TABLE workflow_status (
    workflow_uuid TEXT PRIMARY KEY,
    status TEXT,
    name TEXT,
    authenticated_user TEXT,
    assumed_role TEXT,
    authenticated_roles TEXT,
    request TEXT,
    output TEXT,
    error TEXT,
    executor_id TEXT,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    application_version TEXT,
    application_id TEXT,
    class_name TEXT DEFAULT NULL,
    config_name TEXT DEFAULT NULL,
    recovery_attempts INTEGER DEFAULT 0,
    queue_name TEXT,
    workflow_timeout_ms INTEGER,
    workflow_deadline_epoch_ms INTEGER,
    inputs TEXT,
    started_at_epoch_ms INTEGER,
    deduplication_id TEXT,
    priority INTEGER NOT NULL DEFAULT 0
, queue_partition_key TEXT, forked_from TEXT, "owner_xid" TEXT DEFAULT NULL, "parent_workflow_id" TEXT DEFAULT NULL, "serialization" TEXT DEFAULT NULL, "delay_until_epoch_ms" BIGINT DEFAULT NULL, "was_forked_from" BOOLEAN NOT NULL DEFAULT FALSE, "rate_limited" BOOLEAN NOT NULL DEFAULT FALSE, "completed_at" BIGINT, "attributes" TEXT, "schedule_name" TEXT, "debounce_deadline_epoch_ms" BIGINT DEFAULT NULL, "is_debounced" BOOLEAN NOT NULL DEFAULT FALSE, "application_name" TEXT DEFAULT NULL, "creator_xid" TEXT DEFAULT NULL, "suspend_key" TEXT DEFAULT NULL, "archive_pending" BOOLEAN DEFAULT NULL, "result_waiter_ids" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL);
INSERT INTO "workflow_status" VALUES('6b2e7e3acebb0b4794090db3fae67a6c','SUCCESS','runs',NULL,NULL,NULL,NULL,NULL,NULL,'6b2e7e2f8005b9250af07cea242a07c2',1798209082000,1798209087000,'1',NULL,NULL,NULL,1,'runs',NULL,NULL,NULL,1798209083000,NULL,0,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798209087000,'null',NULL,NULL,0,'jax2tflite','6dd82296-10b2-4002-a299-212346361405',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('6b2e7e3fc8eaef690d58cd44fc3c7722','PENDING','runs',NULL,NULL,NULL,NULL,NULL,NULL,'6b2e7e2f8005b9250af07cea242a07c2',1798209087000,1798209088000,'1',NULL,NULL,NULL,1,'runs',NULL,NULL,NULL,1798209088000,NULL,0,NULL,NULL,'c9d65cb1-cfa6-4b79-863c-07a742de776a',NULL,'portable_json',NULL,0,0,NULL,'null',NULL,NULL,0,'jax2tflite','d922d457-9d4e-4319-90c6-96069f633c5e',NULL,NULL,NULL,NULL,NULL);
CREATE INDEX ix_jax2tflite_runs_status ON jax2tflite_runs (status);
CREATE INDEX ix_jax2tflite_jobs_finished_at ON jax2tflite_jobs (finished_at);
CREATE INDEX ix_jax2tflite_jobs_run_id ON jax2tflite_jobs (run_id);
CREATE INDEX workflow_status_created_at_index ON workflow_status (created_at);
CREATE INDEX idx_workflow_topic ON notifications (destination_uuid, topic);
CREATE INDEX "idx_workflow_status_delayed" ON "workflow_status" ("delay_until_epoch_ms") WHERE status = 'DELAYED';
CREATE INDEX "idx_workflow_status_forked_from" ON "workflow_status" ("forked_from") WHERE "forked_from" IS NOT NULL;
CREATE INDEX "idx_workflow_status_parent_workflow_id" ON "workflow_status" ("parent_workflow_id") WHERE "parent_workflow_id" IS NOT NULL;
CREATE UNIQUE INDEX "uq_workflow_status_dedup_id" ON "workflow_status" ("queue_name", "deduplication_id") WHERE "deduplication_id" IS NOT NULL;
CREATE INDEX "idx_workflow_status_pending" ON "workflow_status" ("created_at") WHERE "status" = 'PENDING';
CREATE INDEX "idx_workflow_status_failed" ON "workflow_status" ("status", "created_at") WHERE "status" IN ('ERROR', 'CANCELLED', 'MAX_RECOVERY_ATTEMPTS_EXCEEDED');
CREATE INDEX "idx_workflow_status_rate_limited" ON "workflow_status" ("queue_name", "started_at_epoch_ms") WHERE "rate_limited" = TRUE;
CREATE INDEX "idx_workflow_status_completed_at" ON "workflow_status" ("completed_at") WHERE "completed_at" IS NOT NULL;
CREATE INDEX "idx_workflow_status_started_at" ON "workflow_status" ("started_at_epoch_ms") WHERE "started_at_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_workflow_status_schedule_name" ON "workflow_status" ("schedule_name") WHERE "schedule_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_owner_version"
    ON application_versions ("application_name", "version_name")
    WHERE "application_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_unclaimed_version"
    ON application_versions ("version_name")
    WHERE "application_name" IS NULL;
CREATE INDEX idx_workflow_input_retention
    ON workflow_input (retention_timestamp);
CREATE INDEX idx_workflow_output_retention
    ON workflow_output (retention_timestamp);
CREATE INDEX idx_operation_outputs_retention
    ON operation_outputs (retention_timestamp);
CREATE INDEX "idx_workflow_status_in_flight_v2" ON "workflow_status" ("queue_name", "status", "priority", "created_at", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING');
CREATE INDEX "idx_workflow_status_partition_dequeue_v3" ON "workflow_status" ("queue_name", "status", "queue_partition_key", "priority", "created_at", "workflow_uuid", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING') AND "queue_partition_key" IS NOT NULL;
CREATE INDEX "idx_operation_outputs_completed_at_function_name_v2" ON "operation_outputs" ("completed_at_epoch_ms", "function_name", "application_name");
CREATE INDEX "idx_application_versions_timestamp" ON "application_versions" ("version_timestamp" DESC);
CREATE INDEX "idx_application_versions_owner_timestamp" ON "application_versions" ("application_name", "version_timestamp" DESC);
CREATE INDEX "idx_workflow_status_suspended" ON "workflow_status" ("delay_until_epoch_ms") WHERE "status" = 'SUSPENDED';
CREATE INDEX "idx_workflow_status_deadline_v2" ON "workflow_status" ("workflow_deadline_epoch_ms") WHERE "status" IN ('ENQUEUED', 'PENDING', 'DELAYED', 'SUSPENDED') AND "workflow_deadline_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_external_objects_store_created_at" ON "external_objects" ("store_id", "created_at");
CREATE INDEX "idx_workflow_status_archive_pending" ON "workflow_status" ("application_name", "completed_at", "workflow_uuid") WHERE "archive_pending" IS TRUE;
CREATE INDEX "idx_workflow_status_object" ON "workflow_status" ("object_name", "created_at", "application_name") WHERE "object_name" IS NOT NULL;
CREATE INDEX "idx_workflow_status_object_id" ON "workflow_status" ("object_id", "created_at", "application_name") WHERE "object_id" IS NOT NULL;
COMMIT;
