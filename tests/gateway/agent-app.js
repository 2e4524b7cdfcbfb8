// A support agent behind HTTP, on the Vercel AI SDK, traced as any Node service would be.
import { createServer } from "node:http";
import { openai } from "@ai-sdk/openai";
import { OpenTelemetry } from "@ai-sdk/otel";
import { context, propagation } from "@opentelemetry/api";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { BatchSpanProcessor, NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { generateText, registerTelemetry, stepCountIs, tool } from "ai";
import { json } from "node:stream/consumers";
import { z } from "zod";

const spanProcessors = [new BatchSpanProcessor(new OTLPTraceExporter())];
new NodeTracerProvider({ spanProcessors }).register();
registerTelemetry(new OpenTelemetry());

const refund = tool({
  inputSchema: z.object({ order: z.string() }),
  execute: async ({ order }) => {
    if (order === "7") throw new Error("the bank is closed");
    return `refunded ${order}`;
  },
});

async function answer(request, response) {
  const { input: prompt } = await json(request);
  const model = openai.chat("m");
  const result = await generateText({ model, prompt, tools: { refund }, stopWhen: stepCountIs(3) });
  response.end(result.text);
}

const server = createServer((request, response) =>
  context.with(propagation.extract(context.active(), request.headers), () => answer(request, response)),
);
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
