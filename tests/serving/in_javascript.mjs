// Prints what transformers.js gives for each folder, as JSON. No option is passed to it.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const library = createRequire(`${process.argv[2]}/`)("@huggingface/transformers");
library.env.allowRemoteModels = false;

const integers = (rows) => new library.Tensor("int64", rows.flat().map(BigInt), [rows.length, rows[0].length]);
const tokens = (ids) => ({ input_ids: integers(ids), attention_mask: integers(ids.map((row) => row.map(() => 1))) });

const jobs = {
  async run(folder, ids, output, pixels) {
    const model = await library.AutoModel.from_pretrained(folder);
    const photos = pixels && { pixel_values: new library.Tensor("float32", pixels.flat(3), [pixels.length, 3, 32, 32]) };
    return (await model({ ...tokens(ids), ...photos }))[output].tolist();
  },
  async generate(folder, ids) {
    const { is_encoder_decoder } = await library.AutoConfig.from_pretrained(folder);
    const kind = is_encoder_decoder ? library.AutoModelForSeq2SeqLM : library.AutoModelForCausalLM;
    const model = await kind.from_pretrained(folder);
    const generated = await model.generate({ ...tokens(ids), min_new_tokens: 4, max_new_tokens: 4 });
    return generated.tolist().map((row) => row.map(Number));
  },
};

const results = [];
for (const [job, ...parameters] of JSON.parse(readFileSync(0, "utf8"))) {
  results.push(await jobs[job](...parameters));
}
console.log(JSON.stringify(results));
