// Holds a conversation through a gateway with the Vercel AI SDK at its defaults.
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const weather = tool({
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `Rain in ${city}`,
});

async function converse(name, generate) {
  const messages = [];
  const answers = [];
  for (const content of ["Weather?", "And tomorrow?"]) {
    messages.push({ role: "user", content });
    const options = { messages, tools: { weather }, stopWhen: stepCountIs(3) };
    const result = await generate({ model: openai(name), ...options });
    answers.push(await result.text);
    messages.push(...(await result.responseMessages));
  }
  return answers;
}

const [name, how] = process.argv.slice(2);
console.log(JSON.stringify(await converse(name, how === "streamed" ? streamText : generateText)));
