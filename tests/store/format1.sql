-- A database of format 1, with a finished job on a synthetic board. Never edit it.
PRAGMA application_id = 1952871021;
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('1');
CREATE TABLE boards (
	identity TEXT NOT NULL, 
	name TEXT NOT NULL, 
	"key" TEXT, 
	address TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	device TEXT NOT NULL, 
	job_id INTEGER, 
	state TEXT NOT NULL, 
	temp_c DOUBLE, 
	last_fault TEXT, 
	last_seen_at DOUBLE NOT NULL, 
	PRIMARY KEY (identity), 
	FOREIGN KEY(device) REFERENCES devices ("key"), 
	FOREIGN KEY(job_id) REFERENCES jobs (id)
);
INSERT INTO "boards" VALUES('a','a','key0','a','agent','4b314f42a56a38d0',1,'idle',NULL,NULL,1.7982077841895573139e+09);
CREATE TABLE devices (
	"key" TEXT NOT NULL, 
	description JSON NOT NULL, 
	reference_hash TEXT, 
	reference_ms DOUBLE, 
	PRIMARY KEY ("key")
);
INSERT INTO "devices" VALUES('4b314f42a56a38d0','{"model": "synthetic board", "cpu": {"triple": "aarch64-linux-gnu", "mcpu": "cortex-a57", "cores": 4, "glibc": "2.27", "mattr": ["+neon"], "l1_bytes": 32768, "l2_bytes": 524288, "cross_compiler": []}, "gpu": null, "jetpack": "", "power_mode": "", "simulated": true, "tvm_version": "0.27.0.post1"}','1eb9d45068147383-ed4c5bd95dfc845b',1.50303691672670165497e+01);
CREATE TABLE events (
	id INTEGER NOT NULL, 
	job_id INTEGER, 
	board TEXT, 
	at DOUBLE NOT NULL, 
	kind TEXT NOT NULL, 
	message TEXT NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(board) REFERENCES boards (identity), 
	FOREIGN KEY(job_id) REFERENCES jobs (id)
);
INSERT INTO "events" VALUES(1,1,NULL,1.79820778316496825222e+09,'queued','Submitted.');
INSERT INTO "events" VALUES(2,1,NULL,1.79820778318597126002e+09,'running','Running.');
INSERT INTO "events" VALUES(3,1,'a',1.79820778347684383387e+09,'board_joined','Board a joined: simulated synthetic board (4 × cortex-a57).');
INSERT INTO "events" VALUES(4,1,NULL,1.7982077842021210194e+09,'done','Done.');
CREATE TABLE jobs (
	id INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	state TEXT NOT NULL, 
	reason TEXT NOT NULL, 
	folder TEXT NOT NULL, 
	model JSON NOT NULL, 
	settings JSON NOT NULL, 
	trials_budget INTEGER NOT NULL, 
	device TEXT, 
	target JSON, 
	created_at DOUBLE NOT NULL, 
	heartbeat_at DOUBLE, 
	elapsed_s DOUBLE NOT NULL, 
	model_ms DOUBLE, 
	rank_correlation DOUBLE, 
	crashes INTEGER NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(device) REFERENCES devices ("key"), 
	UNIQUE (name)
);
INSERT INTO "jobs" VALUES(1,'net','done','','jobs/net-82cc892e','{"source": "net.cfg", "weights": null, "input_shapes": {}, "output_names": [], "classes": null}','{"key":"key0","tracker":"127.0.0.1:9190","server_address":null,"board":null,"arch":null,"trials":4,"trials_per_task":null,"early_stopping":null,"time_limit":null,"seed":0,"history":true,"builders":null,"priority":1,"hours":null,"build_timeout":60.0,"run_timeout":10.0,"repeats":3,"min_sample_ms":10.0}',4,'4b314f42a56a38d0','{"model": "synthetic board", "cpu": {"triple": "aarch64-linux-gnu", "mcpu": "cortex-a57", "cores": 4, "glibc": "2.27", "mattr": ["+neon"], "l1_bytes": 32768, "l2_bytes": 524288, "cross_compiler": []}, "gpu": null, "jetpack": "", "power_mode": "", "simulated": true, "tvm_version": "0.27.0.post1"}',1.79820778315376377104e+09,1.79820778419840884201e+09,7.82743885000854788813e-01,1.0,NULL,0);
CREATE TABLE kernels (
	trial_id INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	host_object BLOB NOT NULL, 
	format TEXT, 
	code BLOB, 
	source TEXT, 
	functions BLOB, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (id)
);
INSERT INTO "kernels" VALUES(1,'kfe5bfffba85ce2d0',X'7B226E616D65223A2022666535626666666261383563653264302D62313637343330383134326133663162222C20226D73223A20382E3732373237393937303439373131337D',NULL,NULL,NULL,NULL);
INSERT INTO "kernels" VALUES(2,'k2e5317ad198c89d3',X'7B226E616D65223A2022326535333137616431393863383964332D65643463356264393564666338343562222C20226D73223A2031352E3033303336393136373236373031377D',NULL,NULL,NULL,NULL);
INSERT INTO "kernels" VALUES(3,'k5506fb8554c61714',X'7B226E616D65223A2022353530366662383535346336313731342D35366238643433636639663532316330222C20226D73223A20332E373131383033333231313235343732367D',NULL,NULL,NULL,NULL);
INSERT INTO "kernels" VALUES(4,'k196f359e2524e658',X'7B226E616D65223A2022313936663335396532353234653635382D30326662323631313334623334633133222C20226D73223A20362E3333313039383137373231353230357D',NULL,NULL,NULL,NULL);
INSERT INTO "kernels" VALUES(5,'k2e5317ad198c89d3',X'7B226E616D65223A2022326535333137616431393863383964332D62666530303633316135386465613438222C20226D73223A2031322E32353235383032363837313839377D',NULL,NULL,NULL,NULL);
INSERT INTO "kernels" VALUES(6,'k2e5317ad198c89d3',X'7B226E616D65223A2022326535333137616431393863383964332D63363765306132306463646438353635222C20226D73223A2031322E3934333238353931383436383830367D',NULL,NULL,NULL,NULL);
INSERT INTO "kernels" VALUES(8,'k2e5317ad198c89d3',X'7B226E616D65223A2022326535333137616431393863383964332D38346566373832396365626333366632222C20226D73223A2031352E3230343636303234353336303738367D',NULL,NULL,NULL,NULL);
CREATE TABLE retimings (
	id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	job_id INTEGER NOT NULL, 
	board TEXT NOT NULL, 
	measured_at DOUBLE NOT NULL, 
	samples_ms JSON NOT NULL, 
	drift DOUBLE NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(board) REFERENCES boards (identity), 
	FOREIGN KEY(job_id) REFERENCES jobs (id), 
	FOREIGN KEY(trial_id) REFERENCES trials (id)
);
INSERT INTO "retimings" VALUES(1,5,1,'a',1.79820778395366048818e+09,'[12.25258026871897, 12.25258026871897, 12.25258026871897, 12.25258026871897, 12.25258026871897]',1.0);
INSERT INTO "retimings" VALUES(2,6,1,'a',1.79820778395707416529e+09,'[12.943285918468806, 12.943285918468806, 12.943285918468806, 12.943285918468806, 12.943285918468806]',1.0);
INSERT INTO "retimings" VALUES(3,8,1,'a',1.79820778395796513553e+09,'[15.204660245360786, 15.204660245360786, 15.204660245360786, 15.204660245360786, 15.204660245360786]',1.0);
INSERT INTO "retimings" VALUES(4,2,1,'a',1.79820778395944738388e+09,'[15.030369167267017, 15.030369167267017, 15.030369167267017, 15.030369167267017, 15.030369167267017]',1.0);
CREATE TABLE suggestions (
	id INTEGER NOT NULL, 
	job_id INTEGER NOT NULL, 
	workload TEXT NOT NULL, 
	variant TEXT NOT NULL, 
	knobs JSON NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(job_id) REFERENCES jobs (id)
);
CREATE TABLE tasks (
	job_id INTEGER NOT NULL, 
	workload TEXT NOT NULL, 
	position INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	weight INTEGER NOT NULL, 
	flops INTEGER NOT NULL, 
	definition TEXT NOT NULL, 
	stopped TEXT, 
	PRIMARY KEY (job_id, workload), 
	FOREIGN KEY(job_id) REFERENCES jobs (id)
);
INSERT INTO "tasks" VALUES(1,'196f359e2524e658',0,'conv 3×3 3→16 @32×32',1,884736,'{"constants":[],"inputs":[{"channels_last":false,"dtype":"float32","name":"x0","shape":[1,3,32,32],"weight":false},{"channels_last":false,"dtype":"float32","name":"x1","shape":[16,3,3,3],"weight":true},{"channels_last":false,"dtype":"float32","name":"x2","shape":[16],"weight":true}],"nodes":[{"attributes":{"pads":[1,1,1,1]},"inputs":["x0","x1","x2"],"op":"Conv","outputs":["v0"]},{"attributes":{"alpha":0.10000000149011612},"inputs":["v0"],"op":"LeakyRelu","outputs":["v1"]}],"operator":{"batch":1,"bias":"x2","channels":3,"filters":16,"filters_last":false,"groups":1,"kind":"conv","matrix":false,"pooled":false,"source":"x0","weights":"x1","window":{"dilation":[1,1],"image":[32,32],"kernel":[3,3],"output":[32,32],"pad":[1,1],"stride":[1,1]}},"opset":20,"origin":null,"outputs":[{"channels_last":true,"dtype":"float32","name":"v1","shape":[1,16,32,32],"weight":false}],"result":"v0","steps":[{"attributes":{"alpha":0.10000000149011612},"inputs":["v0"],"op":"LeakyRelu","outputs":["v1"]}],"version":1}',NULL);
INSERT INTO "tasks" VALUES(1,'fe5bfffba85ce2d0',1,'conv 3×3 16→64 @32×32',1,18874368,'{"constants":[],"inputs":[{"channels_last":true,"dtype":"float32","name":"x0","shape":[1,16,32,32],"weight":false},{"channels_last":false,"dtype":"float32","name":"x1","shape":[64,16,3,3],"weight":true},{"channels_last":false,"dtype":"float32","name":"x2","shape":[64],"weight":true}],"nodes":[{"attributes":{"pads":[1,1,1,1]},"inputs":["x0","x1","x2"],"op":"Conv","outputs":["v0"]},{"attributes":{"alpha":0.10000000149011612},"inputs":["v0"],"op":"LeakyRelu","outputs":["v1"]}],"operator":{"batch":1,"bias":"x2","channels":16,"filters":64,"filters_last":false,"groups":1,"kind":"conv","matrix":false,"pooled":false,"source":"x0","weights":"x1","window":{"dilation":[1,1],"image":[32,32],"kernel":[3,3],"output":[32,32],"pad":[1,1],"stride":[1,1]}},"opset":20,"origin":null,"outputs":[{"channels_last":true,"dtype":"float32","name":"v1","shape":[1,64,32,32],"weight":false}],"result":"v0","steps":[{"attributes":{"alpha":0.10000000149011612},"inputs":["v0"],"op":"LeakyRelu","outputs":["v1"]}],"version":1}',NULL);
INSERT INTO "tasks" VALUES(1,'2e5317ad198c89d3',2,'conv 3×3 64→64 @32×32',2,75497472,'{"constants":[],"inputs":[{"channels_last":true,"dtype":"float32","name":"x0","shape":[1,64,32,32],"weight":false},{"channels_last":false,"dtype":"float32","name":"x1","shape":[64,64,3,3],"weight":true},{"channels_last":false,"dtype":"float32","name":"x2","shape":[64],"weight":true}],"nodes":[{"attributes":{"pads":[1,1,1,1]},"inputs":["x0","x1","x2"],"op":"Conv","outputs":["v0"]},{"attributes":{"alpha":0.10000000149011612},"inputs":["v0"],"op":"LeakyRelu","outputs":["v1"]}],"operator":{"batch":1,"bias":"x2","channels":64,"filters":64,"filters_last":false,"groups":1,"kind":"conv","matrix":false,"pooled":false,"source":"x0","weights":"x1","window":{"dilation":[1,1],"image":[32,32],"kernel":[3,3],"output":[32,32],"pad":[1,1],"stride":[1,1]}},"opset":20,"origin":null,"outputs":[{"channels_last":true,"dtype":"float32","name":"v1","shape":[1,64,32,32],"weight":false}],"result":"v0","steps":[{"attributes":{"alpha":0.10000000149011612},"inputs":["v0"],"op":"LeakyRelu","outputs":["v1"]}],"version":1}',NULL);
INSERT INTO "tasks" VALUES(1,'5506fb8554c61714',3,'conv 1×1 64→18 @32×32',1,2359296,'{"constants":[],"inputs":[{"channels_last":true,"dtype":"float32","name":"x0","shape":[1,64,32,32],"weight":false},{"channels_last":false,"dtype":"float32","name":"x1","shape":[18,64,1,1],"weight":true},{"channels_last":false,"dtype":"float32","name":"x2","shape":[18],"weight":true}],"nodes":[{"attributes":{},"inputs":["x0","x1","x2"],"op":"Conv","outputs":["v0"]},{"attributes":{"alpha":0.10000000149011612},"inputs":["v0"],"op":"LeakyRelu","outputs":["v1"]}],"operator":{"batch":1,"bias":"x2","channels":64,"filters":18,"filters_last":false,"groups":1,"kind":"conv","matrix":false,"pooled":false,"source":"x0","weights":"x1","window":{"dilation":[1,1],"image":[32,32],"kernel":[1,1],"output":[32,32],"pad":[0,0],"stride":[1,1]}},"opset":20,"origin":null,"outputs":[{"channels_last":false,"dtype":"float32","name":"v1","shape":[1,18,32,32],"weight":false}],"result":"v0","steps":[{"attributes":{"alpha":0.10000000149011612},"inputs":["v0"],"op":"LeakyRelu","outputs":["v1"]}],"version":1}',NULL);
CREATE TABLE trials (
	id INTEGER NOT NULL, 
	job_id INTEGER NOT NULL, 
	workload TEXT NOT NULL, 
	device TEXT NOT NULL, 
	board TEXT, 
	kind TEXT NOT NULL, 
	outcome TEXT NOT NULL, 
	measured_at DOUBLE NOT NULL, 
	latency_ms DOUBLE, 
	standing_ms DOUBLE, 
	beaten BOOLEAN NOT NULL, 
	predicted_ms DOUBLE, 
	schedule_hash TEXT NOT NULL, 
	code_hash TEXT, 
	variant TEXT NOT NULL, 
	variant_hash TEXT, 
	dtype TEXT NOT NULL, 
	route TEXT, 
	knobs JSON NOT NULL, 
	error TEXT, 
	samples_ms JSON NOT NULL, 
	drift DOUBLE NOT NULL, 
	phases_s JSON NOT NULL, 
	sensors JSON NOT NULL, 
	resources JSON, 
	feature_version INTEGER NOT NULL, 
	features BLOB NOT NULL, 
	trace BLOB, 
	PRIMARY KEY (id), 
	FOREIGN KEY(board) REFERENCES boards (identity), 
	FOREIGN KEY(device) REFERENCES devices ("key"), 
	FOREIGN KEY(job_id) REFERENCES jobs (id)
);
INSERT INTO "trials" VALUES(1,1,'fe5bfffba85ce2d0','4b314f42a56a38d0','a','default','ok',1.79820778386395215987e+09,8.72727997049711312627e+00,8.72727997049711312627e+00,0,NULL,'b1674308142a3f1b','fe5bfffba85ce2d0-b1674308142a3f1b','winograd4','variant','float32',NULL,'{"rows": 4, "columns": 16, "block": 2, "staged": 0, "panels": 1, "prefetch": 0, "parallel": 1}',NULL,'[8.727279970497113, 8.727279970497113, 8.727279970497113]',1.0,'{"build": 0.0, "board": 0.00017062999995687278}','{"throttled": false}',NULL,1,X'025CC14169D083417D67F640C5052041AD6BA1407FCC82403DB7C040D1C1E540789A54400000803F0000000000000000000000000000803F00008040000080400000000000000000000000000000803F000000000000000000000000000000009A47E3C0000000000000803E00008040000080410000004100008041000080400000283F000000400000803F0000803F000000410000803F0000803F0000000000000000000000000000183F0000903D0000903E6D740B3D0000000000000000',X'789C8B8E0500011500B9');
INSERT INTO "trials" VALUES(2,1,'2e5317ad198c89d3','4b314f42a56a38d0','a','default','ok',1.79820778387935304646e+09,1.50303691672670165497e+01,1.50303691672670165497e+01,1,NULL,'ed4c5bd95dfc845b','2e5317ad198c89d3-ed4c5bd95dfc845b','winograd4','variant','float32',NULL,'{"rows": 4, "columns": 16, "block": 4, "staged": 0, "panels": 4, "prefetch": 1, "parallel": 1}',NULL,'[15.030369167267017, 15.030369167267017, 15.030369167267017]',1.0,'{"build": 0.0, "board": 0.00029666699992958456}','{"throttled": false}',NULL,1,X'025CD14169DD8A415D0A0D41C5052041AD6BA1403DB7C0403DB7C04043C21241789A54400000803F0000000000000000000000000000803F00008040000080400000000000000000000000000000803F00000000000000000000000000000000F1CFEFC0000000000000803E00008040000080410000804100008042000080400000283F000000400000803F0000803F000080400000803F0000803F000000000000803F00000000000094400000103F0000903FF66F623D0000000000000000',X'789C8B8E0500011500B9');
INSERT INTO "trials" VALUES(3,1,'5506fb8554c61714','4b314f42a56a38d0','a','default','ok',1.79820778389210271831e+09,3.71180332112547262113e+00,3.71180332112547262113e+00,0,NULL,'56b8d43cf9f521c0','5506fb8554c61714-56b8d43cf9f521c0','direct','variant','float32',NULL,'{"rows": 4, "columns": 20, "block": 64, "staged": 1, "unroll": 4, "parallel": 1}',NULL,'[3.7118033211254726, 3.7118033211254726, 3.7118033211254726]',1.0,'{"build": 0.0, "board": 0.0011482219997560605}','{"throttled": false}',NULL,1,X'025CA9413005834164FE9A40C5052041AD6BA1403DB7C04006EF87403DB7C0400000803F0000803F000000000000803F000000000000803F00008040000080400000803F00000000000000000000000000000000000000000000000000000000A494B0C000000000E4388E3F000080400000A041000080430000A041000080400000503FE4380E400000803FE4388E3F000080400000803F0000803F0000803F00000000000000000000203E0000003E0000203C000000000000000000000000',X'789C8B8E0500011500B9');
INSERT INTO "trials" VALUES(4,1,'196f359e2524e658','4b314f42a56a38d0','a','default','ok',1.79820778390165138252e+09,6.3310981772152050695e+00,6.3310981772152050695e+00,0,NULL,'02fb261134b34c13','196f359e2524e658-02fb261134b34c13','direct','variant','float32',NULL,'{"rows": 6, "columns": 16, "block": 43, "staged": 0, "unroll": 3, "parallel": 1}',NULL,'[6.331098177215205, 6.331098177215205, 6.331098177215205]',1.0,'{"build": 0.0, "board": 0.0037289390002115397}','{"throttled": false}',NULL,1,X'030A9E41557E6441E732B040C5052041AD6BA140000000407FCC8240DAD59940789A54400000803F0000803F00000000000000000000803F00008040000080400000803F000000000000000000000000000000000000000000000000000000006012AEC0000000000040803F0000C040000080410000814300008041000040400000683F9A9919400040803F0000803F00008040FA827E3F0000803F0000000000000000000000000000583D0080C13B0000583BCF15813C0000000000000000',X'789C8B8E0500011500B9');
INSERT INTO "trials" VALUES(5,1,'2e5317ad198c89d3','4b314f42a56a38d0','a','search','ok',1.79820778391171145439e+09,1.2252580268718970657e+01,1.2252580268718970657e+01,0,NULL,'bfe00631a58dea48','2e5317ad198c89d3-bfe00631a58dea48','direct','variant','float32',NULL,'{"rows": 8, "columns": 8, "block": 32, "staged": 0, "unroll": 4, "parallel": 1}',NULL,'[12.25258026871897, 12.25258026871897, 12.25258026871897]',1.0,'{"propose": 0.0005908149998958834, "build": 0.0, "board": 0.00014347900014399784}','{"throttled": false}',NULL,1,X'025CD14169DD8A415D0A0D41C5052041AD6BA1403DB7C0403DB7C04043C21241789A54400000803F0000000000000000000000000000803F00008040000080400000803F00000000000000000000000000000000000000000000000000000000E92DBBC01E88D23F0000803F00000041000000410000804300008042000080400000183FCDCCCC3F0000803F0000803F000080400000803F0000803F0000000000000000000000000000103F0000003E0000903E0377213C0000000000000000',X'789C8B8E0500011500B9');
INSERT INTO "trials" VALUES(6,1,'2e5317ad198c89d3','4b314f42a56a38d0','a','search','ok',1.79820778391999173159e+09,1.29432859184688062724e+01,1.29432859184688062724e+01,1,NULL,'c67e0a20dcdd8565','2e5317ad198c89d3-c67e0a20dcdd8565','winograd4','variant','float32',NULL,'{"rows": 8, "columns": 8, "block": 2, "staged": 0, "panels": 4, "prefetch": 1, "parallel": 1}',NULL,'[12.943285918468806, 12.943285918468806, 12.943285918468806]',1.0,'{"propose": 0.0005908149998958834, "build": 0.0, "board": 0.00020647699966502842}','{"throttled": false}',NULL,1,X'025CD14169DD8A415D0A0D41C5052041AD6BA1403DB7C0403DB7C04043C21241789A54400000803F0000000000000000000000000000803F00008040000080400000000000000000000000000000803F00000000000000000000000000000000E81AEFC0E308B53C0000803E00000041000000410000804100000042000080400000183FCDCCCC3F0000803F0000803F000080400000803F0000803F000000000000803F00000000000014400000D83E0000903F21D86D3D0000000000000000',X'789C8B8E0500011500B9');
INSERT INTO "trials" VALUES(7,1,'2e5317ad198c89d3','4b314f42a56a38d0','a','search','ok',1.79820778392288327211e+09,1.54834836850139154762e+01,1.54834836850139154762e+01,1,NULL,'fac3111f6ca94b98','2e5317ad198c89d3-fac3111f6ca94b98','winograd2','variant','float32',NULL,'{"rows": 4, "columns": 16, "block": 4, "staged": 0, "panels": 1, "prefetch": 0, "parallel": 1}',NULL,'[15.483483685013915, 15.483483685013915, 15.483483685013915]',1.0,'{"propose": 0.0005908149998958834, "build": 0.0, "board": 0.00014527300027111778}','{"throttled": false}',NULL,1,X'025CD14169DD8A415D0A0D41C5052041AD6BA1403DB7C0403DB7C04043C21241789A54400000803F0000000000000000000000000000803F000080400000804000000000000000000000803F0000000000000000000000000000000000000000C092D5C088E9513F398EE33E00008040000080410000804100008041000080400000283F000000400000803F0000803F000080410000803F0000803F0000000000000000000000000000203F0000203E0000003F610B363D0000000000000000',X'789C8B8E0500011500B9');
INSERT INTO "trials" VALUES(8,1,'2e5317ad198c89d3','4b314f42a56a38d0','a','search','ok',1.79820778392807817456e+09,1.52046602453607864195e+01,1.52046602453607864195e+01,1,NULL,'84ef7829cebc36f2','2e5317ad198c89d3-84ef7829cebc36f2','winograd2','variant','float32',NULL,'{"rows": 4, "columns": 16, "block": 8, "staged": 0, "panels": 4, "prefetch": 0, "parallel": 1}',NULL,'[15.204660245360786, 15.204660245360786, 15.204660245360786]',1.0,'{"propose": 0.0005908149998958834, "build": 0.0, "board": 0.00012326100022619357}','{"throttled": false}',NULL,1,X'025CD14169DD8A415D0A0D41C5052041AD6BA1403DB7C0403DB7C04043C21241789A54400000803F0000000000000000000000000000803F000080400000804000000000000000000000803F0000000000000000000000000000000000000000AE54D6C012DA4B3F398EE33E00008040000080410000004200008042000080400000283F000000400000803F0000803F000000410000803F0000803F000000000000000000000000000084400000003F0000003F67CC0A3D0000000000000000',X'789C8B8E0500011500B9');
CREATE INDEX ix_events_job_id ON events (job_id);
CREATE INDEX trials_by_board ON trials (board, measured_at);
CREATE INDEX trials_by_standing ON trials (workload, device, beaten, standing_ms, job_id);
CREATE INDEX trials_by_task ON trials (job_id, workload, kind, device, latency_ms);
CREATE INDEX trials_in_order ON trials (job_id, kind, id);
CREATE UNIQUE INDEX trials_once ON trials (job_id, workload, device, schedule_hash);
COMMIT;
