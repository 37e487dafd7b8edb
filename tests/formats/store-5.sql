-- A store as format 5 wrote it. Never change it: add one for each new format.
BEGIN TRANSACTION;
CREATE TABLE actions (
    seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, name TEXT, project TEXT, service TEXT,
    group_id TEXT, code TEXT, state TEXT NOT NULL, ended_at REAL, spec TEXT NOT NULL, record TEXT NOT NULL
    , parent TEXT, dropped_cost REAL DEFAULT 0);
INSERT INTO "actions" VALUES(1,'tune',NULL,NULL,NULL,NULL,NULL,'running',NULL,'{"command": "work", "ray": {"workers": "0-4", "gpu_memory": "3GiB"}}','{"id": "tune", "fingerprint": "768b8d53a7b8759d0f347628", "submitted_at": 1000.0, "user": null, "service": null, "lease": false, "of_executor": false, "folder": null, "path": null, "after": [], "group_id": null, "state": "running", "reason": null, "reason_code": null, "number": 1, "retries_used": 0, "quick_ends": 0, "not_before": 0.0, "grown_mib": null, "same_container": false, "ended_at": null, "unreadable": null}',NULL,0.0);
INSERT INTO "actions" VALUES(2,'train',NULL,NULL,NULL,'group/id2',NULL,'running',NULL,'{"command": "work", "gpu_memory": "2GiB", "nodes": 2}','{"id": "train", "fingerprint": "ff9d8404120ddea819dafa7b", "submitted_at": 1000.0, "user": null, "service": null, "lease": false, "of_executor": false, "folder": null, "path": null, "after": [], "group_id": "group/id2", "state": "running", "reason": null, "reason_code": null, "number": 1, "retries_used": 0, "quick_ends": 0, "not_before": 0.0, "grown_mib": null, "same_container": false, "ended_at": null, "unreadable": null, "rank": 0}',NULL,0.0);
INSERT INTO "actions" VALUES(3,'8e36263c4c8f','train-rank-1',NULL,NULL,'group/id2',NULL,'running',NULL,'{"command": "work", "gpu_memory": "2GiB", "profile": "train", "nodes": 2, "name": "train-rank-1"}','{"id": "8e36263c4c8f", "fingerprint": "ff9d8404120ddea819dafa7b", "submitted_at": 1000.0, "user": null, "service": null, "lease": false, "of_executor": false, "folder": null, "path": null, "after": [], "group_id": "group/id2", "state": "running", "reason": null, "reason_code": null, "number": 1, "retries_used": 0, "quick_ends": 0, "not_before": 0.0, "grown_mib": null, "same_container": false, "ended_at": null, "unreadable": null, "parent": "train", "rank": 1}','train',0.0);
INSERT INTO "actions" VALUES(4,'try',NULL,NULL,NULL,NULL,NULL,'succeeded',1044.0,'{"command": "work", "keep_warm": 600.0}','{"id": "try", "fingerprint": "09ef5d646d29154d5f26c471", "submitted_at": 1000.0, "user": null, "service": null, "lease": false, "of_executor": false, "folder": null, "path": null, "after": [], "group_id": null, "state": "succeeded", "reason": "exited with code 0", "reason_code": "completed", "number": 1, "retries_used": 0, "quick_ends": 0, "not_before": 0.0, "grown_mib": null, "same_container": false, "ended_at": 1044.0, "unreadable": null}',NULL,0.0);
INSERT INTO "actions" VALUES(5,'542f7699805d','tune-worker-1',NULL,NULL,NULL,NULL,'failed',1041.0,'{"gpu_memory": "3GiB", "cpus": 1.0, "gpu_model": [], "command": ["ray", "start"], "name": "tune-worker-1", "profile": "tune-workers", "sync": 0}','{"id": "542f7699805d", "fingerprint": "", "submitted_at": 1020.0, "user": null, "service": null, "lease": false, "of_executor": false, "folder": null, "path": null, "after": [], "group_id": null, "state": "failed", "reason": "exited with code 1", "reason_code": "command_failed", "number": 1, "retries_used": 0, "quick_ends": 0, "not_before": 0.0, "grown_mib": null, "same_container": false, "ended_at": 1041.0, "unreadable": null, "parent": "tune", "worker": {"cluster": "tune/1000.0/1", "number": 1, "address": "10.0.0.5:6380", "apart": false, "round": 0}}','tune',0.0);
INSERT INTO "actions" VALUES(6,'e0e14fb4055c','tune-worker-2',NULL,NULL,NULL,NULL,'running',NULL,'{"gpu_memory": "3GiB", "cpus": 1.0, "gpu_model": [], "command": ["ray", "start"], "name": "tune-worker-2", "profile": "tune-workers", "sync": 0}','{"id": "e0e14fb4055c", "fingerprint": "", "submitted_at": 1020.0, "user": null, "service": null, "lease": false, "of_executor": false, "folder": null, "path": null, "after": [], "group_id": null, "state": "running", "reason": null, "reason_code": null, "number": 1, "retries_used": 0, "quick_ends": 0, "not_before": 0.0, "grown_mib": null, "same_container": false, "ended_at": null, "unreadable": null, "parent": "tune", "worker": {"cluster": "tune/1000.0/1", "number": 2, "address": "10.0.0.5:6380", "apart": true, "round": 0}}','tune',0.0);
CREATE TABLE attempts (
    action TEXT NOT NULL, number INTEGER NOT NULL, node TEXT NOT NULL, placed_at REAL NOT NULL, ended_at REAL,
    share REAL NOT NULL, whole_share REAL NOT NULL, price REAL, record TEXT NOT NULL, samples TEXT,
    UNIQUE (action, number)
    );
INSERT INTO "attempts" VALUES('8e36263c4c8f',1,'small-8',1008.0,NULL,0.125,1.0,0.53,'{"number": 1, "node": "small-8", "placed_at": 1008.0, "need": {"gpus": 1, "gpu_mib": 2048, "split": false, "milli_cpus": 250, "memory_mib": 0, "models": [], "node": null, "spot": null, "exclusive": false, "most_mib": null, "data": [], "team": "train", "apart": true}, "slices": [{"uuid": "small-8/0", "index": 0, "memory_mib": 2048}], "share": 0.125, "whole_share": 1.0, "price": 0.53, "simulated": true, "spot": false, "placement_note": null, "env": {"RAYFLEET_GROUP_RANK": "1", "RANK": "1", "PET_NODE_RANK": "1", "RAYFLEET_GROUP_SIZE": "2", "WORLD_SIZE": "2", "PET_NNODES": "2", "RAYFLEET_GROUP_ADDRESS": "10.0.0.1", "MASTER_ADDR": "10.0.0.1", "PET_MASTER_ADDR": "10.0.0.1", "RAYFLEET_GROUP_PORT": "30100", "MASTER_PORT": "30100", "PET_MASTER_PORT": "30100"}, "intent": null, "reason": null, "reason_code": null, "started_at": 1008.0, "ended_at": null, "exit_code": null, "peak": {}, "gpu_limit": null, "wanted_mib": null, "container": null, "ports": [], "healthy": null, "progress": null, "notices": [], "lost": null, "unsaved_until": null, "discard": false, "crew": null, "unreadable": null}',NULL);
INSERT INTO "attempts" VALUES('train',1,'small-7',1008.0,NULL,0.125,1.0,0.53,'{"number": 1, "node": "small-7", "placed_at": 1008.0, "need": {"gpus": 1, "gpu_mib": 2048, "split": false, "milli_cpus": 250, "memory_mib": 0, "models": [], "node": null, "spot": null, "exclusive": false, "most_mib": null, "data": [], "team": "train", "apart": true}, "slices": [{"uuid": "small-7/0", "index": 0, "memory_mib": 2048}], "share": 0.125, "whole_share": 1.0, "price": 0.53, "simulated": true, "spot": false, "placement_note": null, "env": {"RAYFLEET_GROUP_RANK": "0", "RANK": "0", "PET_NODE_RANK": "0", "RAYFLEET_GROUP_SIZE": "2", "WORLD_SIZE": "2", "PET_NNODES": "2", "RAYFLEET_GROUP_ADDRESS": "10.0.0.1", "MASTER_ADDR": "10.0.0.1", "PET_MASTER_ADDR": "10.0.0.1", "RAYFLEET_GROUP_PORT": "30100", "MASTER_PORT": "30100", "PET_MASTER_PORT": "30100"}, "intent": null, "reason": null, "reason_code": null, "started_at": 1009.0, "ended_at": null, "exit_code": null, "peak": {}, "gpu_limit": null, "wanted_mib": null, "container": null, "ports": [], "healthy": null, "progress": null, "notices": [], "lost": null, "unsaved_until": null, "discard": false, "crew": null, "unreadable": null}',NULL);
INSERT INTO "attempts" VALUES('e0e14fb4055c',1,'small-8',1020.0,NULL,0.25,1.0,0.53,'{"number": 1, "node": "small-8", "placed_at": 1020.0, "need": {"gpus": 1, "gpu_mib": 3072, "split": false, "milli_cpus": 1000, "memory_mib": 0, "models": [], "node": null, "spot": null, "exclusive": false, "most_mib": null, "data": [], "team": "tune", "apart": true}, "slices": [{"uuid": "small-8/0", "index": 0, "memory_mib": 3072}], "share": 0.25, "whole_share": 1.0, "price": 0.53, "simulated": true, "spot": false, "placement_note": null, "env": {}, "intent": null, "reason": null, "reason_code": null, "started_at": 1021.0, "ended_at": null, "exit_code": null, "peak": {}, "gpu_limit": null, "wanted_mib": null, "container": null, "ports": [], "healthy": null, "progress": null, "notices": [], "lost": null, "unsaved_until": null, "discard": false, "crew": null, "unreadable": null}',NULL);
INSERT INTO "attempts" VALUES('542f7699805d',1,'small-7',1020.0,1041.0,0.25,1.0,0.53,'{"number": 1, "node": "small-7", "placed_at": 1020.0, "need": {"gpus": 1, "gpu_mib": 3072, "split": false, "milli_cpus": 1000, "memory_mib": 0, "models": [], "node": null, "spot": null, "exclusive": false, "most_mib": null, "data": [], "team": "tune", "apart": false}, "slices": [{"uuid": "small-7/0", "index": 0, "memory_mib": 3072}], "share": 0.25, "whole_share": 1.0, "price": 0.53, "simulated": true, "spot": false, "placement_note": null, "env": {}, "intent": null, "reason": "exited with code 1", "reason_code": "command_failed", "started_at": 1021.0, "ended_at": 1041.0, "exit_code": 1, "peak": {}, "gpu_limit": null, "wanted_mib": null, "container": null, "ports": [], "healthy": null, "progress": null, "notices": [], "lost": null, "unsaved_until": null, "discard": false, "crew": null, "unreadable": null}',NULL);
INSERT INTO "attempts" VALUES('tune',1,'small-7',1008.0,NULL,0.25,0.25,0.53,'{"number": 1, "node": "small-7", "placed_at": 1008.0, "need": {"gpus": 0, "gpu_mib": null, "split": false, "milli_cpus": 1000, "memory_mib": 0, "models": [], "node": null, "spot": null, "exclusive": false, "most_mib": null, "data": [], "team": null, "apart": false}, "slices": [], "share": 0.25, "whole_share": 0.25, "price": 0.53, "simulated": false, "spot": false, "placement_note": null, "env": {}, "intent": null, "reason": null, "reason_code": null, "started_at": 1008.0, "ended_at": null, "exit_code": null, "peak": {}, "gpu_limit": null, "wanted_mib": null, "container": null, "ports": [], "healthy": null, "progress": null, "notices": [], "lost": null, "unsaved_until": null, "discard": false, "crew": {"named": [1, 2], "failures": 1, "round": 1, "not_before": 1041.0, "cause": "worker 1 ended: exited with code 1"}, "unreadable": null}',NULL);
INSERT INTO "attempts" VALUES('try',1,'small-7',1008.0,1044.0,0.25,0.25,0.53,'{"number": 1, "node": "small-7", "placed_at": 1008.0, "need": {"gpus": 0, "gpu_mib": null, "split": false, "milli_cpus": 1000, "memory_mib": 0, "models": [], "node": null, "spot": null, "exclusive": false, "most_mib": null, "data": [], "team": null, "apart": false}, "slices": [], "share": 0.25, "whole_share": 0.25, "price": 0.53, "simulated": false, "spot": false, "placement_note": null, "env": {}, "intent": null, "reason": "exited with code 0", "reason_code": "completed", "started_at": 1008.0, "ended_at": 1044.0, "exit_code": 0, "peak": {}, "gpu_limit": null, "wanted_mib": null, "container": null, "ports": [], "healthy": null, "progress": null, "notices": [], "lost": null, "unsaved_until": null, "discard": false, "crew": null, "unreadable": null}',NULL);
CREATE TABLE contents (
    tree TEXT NOT NULL, object TEXT NOT NULL, PRIMARY KEY (tree, object)
    ) WITHOUT ROWID;
CREATE TABLE events (
    number INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, type TEXT NOT NULL, subject TEXT NOT NULL,
    data TEXT NOT NULL
    );
INSERT INTO "events" VALUES(1,1000.0,'action.state','tune','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(2,1000.0,'action.state','train','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(3,1000.0,'action.state','8e36263c4c8f','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": "train-rank-1", "project": null, "labels": {}, "user": null, "parent": "train"}');
INSERT INTO "events" VALUES(4,1000.0,'action.state','try','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(5,1001.0,'node.state','node-id3','{"state": "claiming", "type": "small", "name": null, "reason": null}');
INSERT INTO "events" VALUES(6,1001.0,'node.state','node-id5','{"state": "claiming", "type": "small", "name": null, "reason": null}');
INSERT INTO "events" VALUES(7,1008.0,'node.state','small-7','{"state": "held", "type": "small", "name": null, "reason": "its agent is starting"}');
INSERT INTO "events" VALUES(8,1008.0,'node.state','small-8','{"state": "held", "type": "small", "name": null, "reason": "its agent is starting"}');
INSERT INTO "events" VALUES(9,1008.0,'node.state','small-7','{"state": "ready", "type": "small", "name": null, "reason": null, "launch_seconds": 7.0}');
INSERT INTO "events" VALUES(10,1008.0,'action.state','tune','{"state": "starting", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-7", "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(11,1008.0,'action.state','try','{"state": "starting", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-7", "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(12,1008.0,'node.state','small-8','{"state": "ready", "type": "small", "name": null, "reason": null, "launch_seconds": 7.0}');
INSERT INTO "events" VALUES(13,1008.0,'action.state','train','{"state": "starting", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-7", "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(14,1008.0,'action.state','8e36263c4c8f','{"state": "starting", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-8", "name": "train-rank-1", "project": null, "labels": {}, "user": null, "parent": "train"}');
INSERT INTO "events" VALUES(15,1009.0,'action.state','tune','{"state": "running", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-7", "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(16,1009.0,'action.state','try','{"state": "running", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-7", "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(17,1009.0,'action.state','8e36263c4c8f','{"state": "running", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-8", "name": "train-rank-1", "project": null, "labels": {}, "user": null, "parent": "train"}');
INSERT INTO "events" VALUES(18,1010.0,'action.state','train','{"state": "running", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-7", "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(19,1020.0,'action.state','542f7699805d','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": "tune-worker-1", "project": null, "labels": {}, "user": null, "parent": "tune"}');
INSERT INTO "events" VALUES(20,1020.0,'action.state','e0e14fb4055c','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": "tune-worker-2", "project": null, "labels": {}, "user": null, "parent": "tune"}');
INSERT INTO "events" VALUES(21,1020.0,'action.state','542f7699805d','{"state": "starting", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-7", "name": "tune-worker-1", "project": null, "labels": {}, "user": null, "parent": "tune"}');
INSERT INTO "events" VALUES(22,1020.0,'action.state','e0e14fb4055c','{"state": "starting", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-8", "name": "tune-worker-2", "project": null, "labels": {}, "user": null, "parent": "tune"}');
INSERT INTO "events" VALUES(23,1022.0,'action.state','542f7699805d','{"state": "running", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-7", "name": "tune-worker-1", "project": null, "labels": {}, "user": null, "parent": "tune"}');
INSERT INTO "events" VALUES(24,1022.0,'action.state','e0e14fb4055c','{"state": "running", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-8", "name": "tune-worker-2", "project": null, "labels": {}, "user": null, "parent": "tune"}');
INSERT INTO "events" VALUES(25,1041.0,'action.state','542f7699805d','{"state": "failed", "reason": "exited with code 1", "reason_code": "command_failed", "attempt": 1, "exit_code": 1, "node": "small-7", "name": "tune-worker-1", "project": null, "labels": {}, "user": null, "parent": "tune"}');
INSERT INTO "events" VALUES(26,1044.0,'action.state','try','{"state": "succeeded", "reason": "exited with code 0", "reason_code": "completed", "attempt": 1, "exit_code": 0, "node": "small-7", "name": null, "project": null, "labels": {}, "user": null}');
CREATE TABLE inputs (
    action TEXT NOT NULL, name TEXT NOT NULL, source TEXT, tree TEXT, size INTEGER NOT NULL,
    PRIMARY KEY (action, name)
    );
CREATE TABLE loose_trees (id TEXT PRIMARY KEY);
CREATE TABLE namesakes (
    action TEXT PRIMARY KEY, token TEXT NOT NULL
    ) WITHOUT ROWID;
CREATE TABLE objects (
    name TEXT PRIMARY KEY, size INTEGER NOT NULL, state TEXT NOT NULL, trees INTEGER NOT NULL DEFAULT 0,
    offers INTEGER NOT NULL DEFAULT 0, kept_until REAL NOT NULL DEFAULT 0,
    wanted_until REAL NOT NULL DEFAULT 0, origin TEXT
    ) WITHOUT ROWID;
CREATE TABLE removed_attempts (
    action TEXT NOT NULL, node TEXT NOT NULL, placed_at REAL NOT NULL, ended_at REAL NOT NULL,
    share REAL NOT NULL, whole_share REAL NOT NULL, project TEXT, labels TEXT NOT NULL
    , parent TEXT);
CREATE TABLE rentals (
    node TEXT NOT NULL, type TEXT NOT NULL, price REAL, started_at REAL NOT NULL, seen_at REAL NOT NULL,
    open INTEGER NOT NULL
    , holder TEXT);
INSERT INTO "rentals" VALUES('head-1','head',0.0,1001.0,1001.0,1,NULL);
INSERT INTO "rentals" VALUES('small-7','small',0.53,1003.0,1003.0,1,'fleet');
INSERT INTO "rentals" VALUES('small-8','small',0.53,1003.0,1003.0,1,'fleet');
CREATE TABLE shelves (
    shelf TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (shelf, key)
    );
INSERT INTO "shelves" VALUES('capacities','small','{"cards": [16384], "memory": 16384, "models": ["simulated"], "cpus": 4, "offer": "[\"[4, 16384, [{\\\"model\\\": \\\"simulated\\\", \\\"memory_mib\\\": 16384}]]\", null]"}');
INSERT INTO "shelves" VALUES('nodes','node-id5','{"key": "node-id5", "type": "small", "claim": "rayfleet-claim-id6", "since": 1008.0, "phase": "ready", "cause": "agent_reported", "detail": null, "claimed_at": 1001.0, "machine": "small-8", "hardware": "[4, 16384, [{\"model\": \"simulated\", \"memory_mib\": 16384}]]", "ip": "10.0.0.1", "name": null, "kept": false, "keep_until": null, "keep_idle": null, "warm_until": null, "warm_for": null, "leaving": null, "overdue": false}');
INSERT INTO "shelves" VALUES('nodes','node-id3','{"key": "node-id3", "type": "small", "claim": "rayfleet-claim-id4", "since": 1008.0, "phase": "ready", "cause": "agent_reported", "detail": null, "claimed_at": 1001.0, "machine": "small-7", "hardware": "[4, 16384, [{\"model\": \"simulated\", \"memory_mib\": 16384}]]", "ip": "10.0.0.1", "name": null, "kept": false, "keep_until": null, "keep_idle": null, "warm_until": 1644.0, "warm_for": "try", "leaving": null, "overdue": false}');
CREATE TABLE snapshots (action TEXT PRIMARY KEY, tree TEXT NOT NULL, record TEXT NOT NULL);
CREATE TABLE state_counts (state TEXT PRIMARY KEY, actions INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "state_counts" VALUES('failed',1);
INSERT INTO "state_counts" VALUES('pending',0);
INSERT INTO "state_counts" VALUES('running',4);
INSERT INTO "state_counts" VALUES('starting',0);
INSERT INTO "state_counts" VALUES('succeeded',1);
CREATE TABLE stored_bytes (total INTEGER NOT NULL);
INSERT INTO "stored_bytes" VALUES(0);
CREATE TABLE trees (
    id TEXT PRIMARY KEY, manifest TEXT, size INTEGER NOT NULL, files INTEGER NOT NULL, used_at REAL NOT NULL,
    committed_at REAL NOT NULL DEFAULT 0
    );
CREATE INDEX actions_by_state ON actions (state, seq);
CREATE INDEX actions_by_name ON actions (name) WHERE name IS NOT NULL;
CREATE INDEX actions_by_service ON actions (service) WHERE service IS NOT NULL;
CREATE INDEX actions_by_group ON actions (group_id) WHERE group_id IS NOT NULL;
CREATE INDEX actions_by_end ON actions (ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX objects_in_no_tree ON objects (name) WHERE trees = 0;
CREATE INDEX objects_offered ON objects (name, kept_until, size) WHERE state = 'offered';
CREATE INDEX objects_doomed ON objects (name) WHERE state = 'doomed';
CREATE INDEX objects_elsewhere ON objects (name) WHERE origin IS NOT NULL;
CREATE INDEX contents_by_object ON contents (object);
CREATE TRIGGER object_added AFTER INSERT ON objects
    BEGIN UPDATE stored_bytes SET total = total + new.size; END;
CREATE TRIGGER object_resized AFTER UPDATE OF size ON objects WHEN new.size != old.size
    BEGIN UPDATE stored_bytes SET total = total + new.size - old.size; END;
CREATE TRIGGER object_removed AFTER DELETE ON objects
    BEGIN UPDATE stored_bytes SET total = total - old.size; END;
CREATE TRIGGER content_added AFTER INSERT ON contents
    BEGIN UPDATE objects SET trees = trees + 1 WHERE name = new.object; END;
CREATE TRIGGER content_removed AFTER DELETE ON contents
    BEGIN UPDATE objects SET trees = trees - 1 WHERE name = old.object; END;
CREATE INDEX snapshots_by_tree ON snapshots (tree);
CREATE INDEX inputs_by_tree ON inputs (tree) WHERE tree IS NOT NULL;
CREATE INDEX inputs_by_source ON inputs (source) WHERE source IS NOT NULL;
CREATE INDEX actions_by_code ON actions (code) WHERE code IS NOT NULL;
CREATE INDEX removed_attempts_by_action ON removed_attempts (action);
CREATE INDEX namesakes_by_token ON namesakes (token);
CREATE INDEX rentals_by_node ON rentals (node, seen_at);
CREATE INDEX rentals_open ON rentals (node) WHERE open;
CREATE INDEX attempts_by_end ON attempts (ended_at);
CREATE INDEX removed_attempts_by_end ON removed_attempts (ended_at);
CREATE INDEX actions_live_by_name ON actions (name) WHERE name IS NOT NULL AND ended_at IS NULL;
CREATE TRIGGER action_added AFTER INSERT ON actions BEGIN
    INSERT INTO state_counts VALUES (new.state, 1) ON CONFLICT (state) DO UPDATE SET actions = actions + 1;
    END;
CREATE TRIGGER action_moved AFTER UPDATE OF state ON actions WHEN new.state != old.state BEGIN
    UPDATE state_counts SET actions = actions - 1 WHERE state = old.state;
    INSERT INTO state_counts VALUES (new.state, 1) ON CONFLICT (state) DO UPDATE SET actions = actions + 1;
    END;
CREATE TRIGGER action_removed AFTER DELETE ON actions BEGIN
    UPDATE state_counts SET actions = actions - 1 WHERE state = old.state;
    END;
CREATE INDEX actions_by_parent ON actions (parent, ended_at, group_id) WHERE parent IS NOT NULL;
CREATE INDEX live_workers ON actions (seq)
    WHERE parent NOT NULL AND group_id IS NULL AND ended_at IS NULL;
CREATE TRIGGER worker_ended AFTER UPDATE OF ended_at ON actions
    WHEN new.ended_at NOT NULL AND new.parent NOT NULL AND new.group_id IS NULL BEGIN
    DELETE FROM inputs WHERE action = new.id;
    UPDATE actions SET code = NULL WHERE seq = new.seq;
    END;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('actions',6);
INSERT INTO "sqlite_sequence" VALUES('events',26);
COMMIT;
PRAGMA user_version = 5;
