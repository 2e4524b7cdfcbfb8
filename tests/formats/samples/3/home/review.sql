BEGIN TRANSACTION;
CREATE TABLE items (suite TEXT, id TEXT, item TEXT, PRIMARY KEY (suite, id));
INSERT INTO "items" VALUES('../evals/shop.eval.yaml','r2893e63ca62','{"id":"r2893e63ca62","input":"My card was declined","output":"billing","source":"logs.csv:2"}');
COMMIT;
PRAGMA user_version = 1;
