// The whole workflow from Node.js. Start `hedgerow serve`, then: node workflow.js [HOST:PORT]
import { Hedgerow } from "./client.js";

const client = new Hedgerow(process.argv[2] ?? "127.0.0.1:50051");
const scenario = {
  market: { dates: 10, underlyings: [{ gbm: { volatility: 0.2 } }] },
  book: [{ european: { right: "RIGHT_CALL", strike: 100 }, quantity: -1 }],
  observe: ["OBSERVABLE_SPOT"],
};
const paths = 20000;

const { config } = await client.call("Sample", { scenario, paths: 1 });
const { status } = await client.call("CreateModel", {
  config: { ...config, policy_engine: "auto", objective: { cvar: { alpha: 0.9 } } },
});
const model = { model_id: status.model_id };

const splits = ["SPLIT_TRAIN", "SPLIT_VALIDATION", "SPLIT_TEST"];
const partitions = splits.map((split, index) => ({ split, first_path: index * paths, paths }));
await client.call("RegisterDataset", { ...model, dataset_id: "gbm", partitions });
for (const { split, first_path } of partitions) {
  const { marks, features, payoffs } = await client.call("Sample", { scenario, paths, first_path });
  const batch = { paths, provenance: { dataset_id: "gbm", first_path }, marks, features, payoffs };
  await client.call("UploadBatch", { ...model, batch_id: split, split, batch });
}

const first = { ...model, batch_id: "SPLIT_TRAIN", expected_version: 0 };
const { version } = await client.call("Update", first);
const staleCode = await client.call("Update", first).catch((error) => error.code);
const training = { ...first, expected_version: version, validation_batch_id: "SPLIT_VALIDATION", updates: 300 };
const { job } = await client.call("Train", training);
const { comparison } = await client.call("Evaluate", { ...model, batch_id: "SPLIT_TEST", compare: true });

const { checkpoint } = await client.call("GetCheckpoint", model);
const restored = await client.call("RestoreModel", { checkpoint });
const holdings = [];
for (const { model_id } of [model, restored.status]) {
  const today = { step: 0, paths: 1, features: { numbers: [0] }, previous_holdings: { numbers: [0] } };
  holdings.push((await client.call("Infer", { model_id, ...today })).holdings.numbers[0]);
  await client.call("DeleteModel", { model_id });
}
client.close();

const risks = Object.fromEntries(comparison.strategies.map(({ name, risk }) => [name, risk.value]));
console.log(JSON.stringify({ version: Number(job.version), staleCode, risks, holdings }));
