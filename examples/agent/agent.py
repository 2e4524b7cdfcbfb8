"""An agent that calls tools until the model has an answer."""

import json
from pathlib import Path

import evalship

ORDERS = {"A-1": "delivered", "A-2": "lost", "A-3": "lost"}

client = evalship.Client.from_suite(Path(__file__).with_name("orders.eval.yaml"))


@evalship.step(kind="tool")
def find_order(order):
    return ORDERS.get(order, "no such order")


@evalship.step(kind="tool")
def refund(order):
    if order == "A-3":
        raise ConnectionError("the bank did not answer")
    return f"refunded {order}"


TOOLS = {"find_order": find_order, "refund": refund}


def handle(request):
    messages = request if isinstance(request, list) else [{"role": "user", "content": request}]
    for _ in range(5):
        reply = client.ask(messages)
        messages.append(reply.message)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": run(call)})
    return evalship.Output(reply.text, messages=messages)


def run(call):
    tool, arguments = call["function"]["name"], call["function"]["arguments"]
    try:
        return TOOLS[tool](**json.loads(arguments))
    except Exception as error:  # The model is told, so that it can tell the user.
        return f"Error: {error}"
