def test_a_sampled_judges_spend_is_counted_but_not_as_a_request(serve, server, write, until):
    server.reply = "PASS"
    suite = """
        model: {id: "openai:small", price: {input: 100000, output: 0}}
        models: {judge: {id: "openai:judge", price: {input: 300000, output: 0}}}
        judges: [{name: "right", question: "Is it right?", model: judge, sample: 1}]
    """
    write("evals/help.eval.yaml", suite)
    door = serve("--workers", "2")
    assert door.ask(model="help").status == 200

    until(lambda: door.metric("cost_usd_total", suite="help") == 4)
    assert door.metric("calls_total") == 2
    assert door.metric("requests_total") == door.metric("request_seconds_count") == 1
