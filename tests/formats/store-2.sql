-- A store as format 2 wrote it. Never change this file: add one for each new format.
BEGIN TRANSACTION;
CREATE TABLE actions (
    seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, name TEXT, project TEXT, service TEXT,
    group_id TEXT, code TEXT, state TEXT NOT NULL, ended_at REAL, spec TEXT NOT NULL, record TEXT NOT NULL
    );
INSERT INTO "actions" VALUES(1,'failed',NULL,NULL,NULL,NULL,NULL,'failed',1041.0,'{"command": "work", "node": "dev"}','{"id": "failed", "fingerprint": "3ff187101e32cf85e93c46c4", "submitted_at": 1020.0, "user": null, "service": null, "lease": false, "folder": null, "path": null, "after": [], "group_id": null, "state": "failed", "reason": "exited with code 3", "reason_code": "command_failed", "number": 1, "retries_used": 0, "quick_ends": 0, "not_before": 0.0, "grown_mib": null, "same_container": false, "ended_at": 1041.0, "unreadable": null}');
INSERT INTO "actions" VALUES(2,'all-cards','fit',NULL,NULL,NULL,NULL,'running',NULL,'{"command": "work", "gpu_memory": "auto", "gpu_memory_guess": "4GiB", "gpus": "all", "node": "big", "name": "fit"}','{"id": "all-cards", "fingerprint": "39a1d3e36c848046ae9fa1c8", "submitted_at": 1020.0, "user": null, "service": null, "lease": false, "folder": null, "path": null, "after": [], "group_id": null, "state": "running", "reason": null, "reason_code": null, "number": 1, "retries_used": 0, "quick_ends": 0, "not_before": 0.0, "grown_mib": null, "same_container": false, "ended_at": null, "unreadable": null}');
INSERT INTO "actions" VALUES(3,'drained',NULL,NULL,NULL,NULL,NULL,'running',NULL,'{"command": "work", "node": "dev"}','{"id": "drained", "fingerprint": "7cf5ebd5e90c6b40979aab54", "submitted_at": 1020.0, "user": null, "service": null, "lease": false, "folder": null, "path": null, "after": [], "group_id": null, "state": "running", "reason": "stopping: node small-4 is being stopped", "reason_code": "node_drained", "number": 1, "retries_used": 0, "quick_ends": 0, "not_before": 0.0, "grown_mib": null, "same_container": false, "ended_at": null, "unreadable": null}');
INSERT INTO "actions" VALUES(4,'waiting',NULL,NULL,NULL,NULL,NULL,'pending',NULL,'{"command": "work", "after": ["all-cards"]}','{"id": "waiting", "fingerprint": "9b2d3b010cff5ba76fbd1d8e", "submitted_at": 1020.0, "user": null, "service": null, "lease": false, "folder": null, "path": null, "after": ["all-cards"], "group_id": null, "state": "pending", "reason": null, "reason_code": "submitted", "number": 1, "retries_used": 0, "quick_ends": 0, "not_before": 0.0, "grown_mib": null, "same_container": false, "ended_at": null, "unreadable": null}');
CREATE TABLE attempts (
    action TEXT NOT NULL, number INTEGER NOT NULL, node TEXT NOT NULL, placed_at REAL NOT NULL, ended_at REAL,
    share REAL NOT NULL, whole_share REAL NOT NULL, price REAL, record TEXT NOT NULL, samples TEXT,
    UNIQUE (action, number)
    );
INSERT INTO "attempts" VALUES('all-cards',1,'big-9',1028.0,NULL,1.66666666666666657414e-01,1.0,2.0,'{"number": 1, "node": "big-9", "placed_at": 1028.0, "need": {"gpus": "all", "gpu_mib": 4096, "split": false, "milli_cpus": 250, "memory_mib": 0, "models": [], "node": "big", "spot": null, "exclusive": false, "most_mib": null}, "slices": [{"uuid": "big-9/0", "index": 0, "memory_mib": 4096}, {"uuid": "big-9/1", "index": 1, "memory_mib": 4096}], "share": 0.16666666666666666, "whole_share": 1.0, "price": 2.0, "simulated": true, "env": {}, "intent": null, "reason": null, "reason_code": null, "started_at": 1028.0, "ended_at": null, "exit_code": null, "peak": {}, "container": null, "ports": [], "healthy": null, "progress": null, "notices": [], "unreadable": null}',NULL);
INSERT INTO "attempts" VALUES('failed',1,'small-4',1020.0,1041.0,0.25,0.25,0.53,'{"number": 1, "node": "small-4", "placed_at": 1020.0, "need": {"gpus": 0, "gpu_mib": null, "split": false, "milli_cpus": 1000, "memory_mib": 0, "models": [], "node": "dev", "spot": null, "exclusive": false, "most_mib": null}, "slices": [], "share": 0.25, "whole_share": 0.25, "price": 0.53, "simulated": false, "env": {}, "intent": null, "reason": "exited with code 3", "reason_code": "command_failed", "started_at": 1021.0, "ended_at": 1041.0, "exit_code": 3, "peak": {}, "container": null, "ports": [], "healthy": null, "progress": null, "notices": [], "unreadable": null}',NULL);
INSERT INTO "attempts" VALUES('drained',1,'small-4',1020.0,NULL,0.25,0.25,0.53,'{"number": 1, "node": "small-4", "placed_at": 1020.0, "need": {"gpus": 0, "gpu_mib": null, "split": false, "milli_cpus": 1000, "memory_mib": 0, "models": [], "node": "dev", "spot": null, "exclusive": false, "most_mib": null}, "slices": [], "share": 0.25, "whole_share": 0.25, "price": 0.53, "simulated": false, "env": {}, "intent": "requeue", "reason": "node small-4 is being stopped", "reason_code": "node_drained", "started_at": 1021.0, "ended_at": null, "exit_code": null, "peak": {}, "container": null, "ports": [], "healthy": null, "progress": null, "notices": [], "unreadable": null}',NULL);
CREATE TABLE events (
    number INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, type TEXT NOT NULL, subject TEXT NOT NULL,
    data TEXT NOT NULL
    );
INSERT INTO "events" VALUES(1,1000.0,'node.state','node-id2','{"state": "claiming", "type": "small", "name": "dev", "reason": null}');
INSERT INTO "events" VALUES(2,1007.0,'node.state','small-4','{"state": "held", "type": "small", "name": "dev", "reason": "its agent is starting"}');
INSERT INTO "events" VALUES(3,1007.0,'node.state','small-4','{"state": "ready", "type": "small", "name": "dev", "reason": null, "launch_seconds": 7.0}');
INSERT INTO "events" VALUES(4,1020.0,'action.state','failed','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(5,1020.0,'action.state','all-cards','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": "fit", "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(6,1020.0,'action.state','drained','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(7,1020.0,'action.state','waiting','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(8,1020.0,'action.state','failed','{"state": "starting", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-4", "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(9,1020.0,'action.state','drained','{"state": "starting", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-4", "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(10,1021.0,'node.state','node-id7','{"state": "claiming", "type": "big", "name": null, "reason": null}');
INSERT INTO "events" VALUES(11,1022.0,'action.state','failed','{"state": "running", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-4", "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(12,1022.0,'action.state','drained','{"state": "running", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-4", "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(13,1028.0,'node.state','big-9','{"state": "held", "type": "big", "name": null, "reason": "its agent is starting"}');
INSERT INTO "events" VALUES(14,1028.0,'node.state','big-9','{"state": "ready", "type": "big", "name": null, "reason": null, "launch_seconds": 7.0}');
INSERT INTO "events" VALUES(15,1028.0,'action.state','all-cards','{"state": "starting", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "big-9", "name": "fit", "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(16,1029.0,'action.state','all-cards','{"state": "running", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "big-9", "name": "fit", "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(17,1041.0,'action.state','failed','{"state": "failed", "reason": "exited with code 3", "reason_code": "command_failed", "attempt": 1, "exit_code": 3, "node": "small-4", "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(18,1043.0,'node.state','small-4','{"state": "draining", "type": "small", "name": "dev", "reason": "being stopped"}');
CREATE TABLE rentals (
    node TEXT NOT NULL, type TEXT NOT NULL, price REAL, started_at REAL NOT NULL, seen_at REAL NOT NULL,
    open INTEGER NOT NULL
    );
INSERT INTO "rentals" VALUES('head-1','head',0.0,1001.0,1001.0,1);
INSERT INTO "rentals" VALUES('small-4','small',0.53,1002.0,1002.0,1);
INSERT INTO "rentals" VALUES('big-9','big',2.0,1023.0,1023.0,1);
CREATE TABLE shelves (
    shelf TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (shelf, key)
    );
INSERT INTO "shelves" VALUES('capacities','small','{"cards": [16384], "memory": 16384, "models": ["simulated"], "cpus": 4, "offer": "[\"[4, 16384, [{\\\"model\\\": \\\"simulated\\\", \\\"memory_mib\\\": 16384}]]\", null]"}');
INSERT INTO "shelves" VALUES('nodes','node-id7','{"key": "node-id7", "type": "big", "claim": "rayfleet-claim-id8", "since": 1028.0, "phase": "ready", "cause": "agent_reported", "detail": null, "claimed_at": 1021.0, "machine": "big-9", "hardware": "[8, 32768, [{\"model\": \"simulated\", \"memory_mib\": 24576}, {\"model\": \"simulated\", \"memory_mib\": 24576}]]", "ip": "10.0.0.1", "name": null, "kept": false, "keep_until": null, "keep_idle": null, "leaving": null}');
INSERT INTO "shelves" VALUES('capacities','big','{"cards": [24576, 24576], "memory": 32768, "models": ["simulated", "simulated"], "cpus": 8, "offer": "[\"[8, 32768, [{\\\"model\\\": \\\"simulated\\\", \\\"memory_mib\\\": 24576}, {\\\"model\\\": \\\"simulated\\\", \\\"memory_mib\\\": 24576}]]\", null]"}');
INSERT INTO "shelves" VALUES('nodes','node-id2','{"key": "node-id2", "type": "small", "claim": "rayfleet-claim-id3", "since": 1007.0, "phase": "draining", "cause": "stop_asked", "detail": null, "claimed_at": 1000.0, "machine": "small-4", "hardware": "[4, 16384, [{\"model\": \"simulated\", \"memory_mib\": 16384}]]", "ip": "10.0.0.1", "name": "dev", "kept": true, "keep_until": null, "keep_idle": null, "leaving": "stop"}');
CREATE INDEX actions_by_state ON actions (state, seq);
CREATE INDEX actions_by_name ON actions (name) WHERE name IS NOT NULL;
CREATE INDEX actions_by_service ON actions (service) WHERE service IS NOT NULL;
CREATE INDEX actions_by_group ON actions (group_id) WHERE group_id IS NOT NULL;
CREATE INDEX actions_by_end ON actions (ended_at) WHERE ended_at IS NOT NULL;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('events',18);
INSERT INTO "sqlite_sequence" VALUES('actions',4);
COMMIT;
PRAGMA user_version = 2;
