"""Agents' runs for the tests of reports: a live agent, and recorded histories."""

import json

from scripted import chat

AGENT = """
    import json
    import evalship

    client = evalship.Client("openai:gpt-4o")

    @evalship.step(kind="tool")
    def find_order(order):
        return {"order": order, "status": "lost"}

    @evalship.step(kind="tool")
    def refund(order, amount):
        if order == "A-9":
            raise RuntimeError("the bank is down")
        return f"refunded {amount}"

    def handle(request):
        messages = request if isinstance(request, list) else [{"role": "user", "content": request}]
        while (reply := client.ask(messages)).tool_calls:
            messages = [*messages, reply.message]
            for call in reply.tool_calls:
                try:
                    tool = globals()[call["function"]["name"]]
                    result = json.dumps(tool(**json.loads(call["function"]["arguments"])))
                except RuntimeError:
                    result = "null"
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        return reply.text
    """


def call(name, id="call-1", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": id, "type": "function", "function": function}


def refunding(amount):
    """A model that looks up the order which the user named last, refunds it, and says so."""

    def reply(request):
        messages = request.body["messages"]
        at = max(at for at, one in enumerate(messages) if one["role"] == "user")
        order = messages[at]["content"].split()[-1]
        plan = [
            call("find_order", order=order),
            call("refund", "call-2", order=order, amount=amount),
        ]
        done = sum(one["role"] == "tool" for one in messages[at:])
        if not order.startswith("A-"):
            return "Which order?"
        return (
            chat(None, "tool_calls", tool_calls=[plan[done]])
            if plan[done:]
            else "I have refunded it."
        )

    return reply


def history(*calls, asked="Help me", answer="Done."):
    """A recorded run. Each call is a tool's name, its arguments and its result."""
    messages = [{"role": "user", "content": asked}]
    for number, (name, arguments, result) in enumerate(calls):
        made = call(name, f"call-{number}", **arguments)
        messages.append({"role": "assistant", "content": None, "tool_calls": [made]})
        messages.append({"role": "tool", "tool_call_id": made["id"], "content": result})
    return [*messages, {"role": "assistant", "content": answer}]
