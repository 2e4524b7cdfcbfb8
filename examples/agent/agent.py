"""An agent that calls tools until the model has an answer."""

import json
from pathlib import Path

import evalship

ORDERS = {"A-1": "delivered", "A-2": "lost"}
TOOLS = {
    "find_order": lambda order: ORDERS.get(order, "no such order"),
    "refund": lambda order: f"refunded {order}",
}

client = evalship.Client.from_suite(Path(__file__).with_name("orders.eval.yaml"))


def handle(request):
    messages = request if isinstance(request, list) else [{"role": "user", "content": request}]
    called = []
    for _ in range(5):
        reply = client.ask(messages)
        if not reply.tool_calls:
            break
        called += reply.tool_calls
        messages.append(reply.message)
        for call in reply.tool_calls:
            tool, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            found = TOOLS[tool](**arguments)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": found})
    return evalship.Output(reply.text, tool_calls=called)
