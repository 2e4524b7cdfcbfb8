// Drives a gateway with the official npm package, and prints what came back.
import OpenAI from "openai";

const client = new OpenAI({ baseURL: process.argv[2], apiKey: "unused" });
const ask = (content, more) => ({ model: "suite", messages: [{ role: "user", content }], ...more });
const failure = (call) => call.then(() => "no error", (error) => [error.status ?? null, error.code]);

async function words(text) {
  const found = [];
  for await (const chunk of await client.chat.completions.create(ask(text, { stream: true }))) {
    if (chunk.choices[0].delta.content) found.push(chunk.choices[0].delta.content);
  }
  return found;
}

const plain = await client.chat.completions.create(ask("plain"));
const tool = await client.chat.completions.stream(ask("tool")).finalMessage();
const response = await client.responses.create({ model: "suite", input: "response" });
const streamed = await client.responses.stream({ model: "m", input: "tool" }).finalResponse();

console.log(
  JSON.stringify({
    plain: plain.choices[0].message.content,
    streamed: await words("streamed"),
    tool: JSON.parse(tool.tool_calls[0].function.arguments),
    response: response.output_text,
    streamedResponse: streamed.output.map((item) => item.type),
    missing: await failure(client.chat.completions.create(ask("missing"))),
    cut: await failure(words("cut")),
  }),
);
