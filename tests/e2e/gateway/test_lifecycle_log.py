from support import wait_until


def test_gateway_logs_its_start_loads_and_promotions(served):
    log_path = served.path / "logs" / "gateway.log"
    for expected in (
        f"grpc {served.read_state('gateway')['address']}",
        "release states: no live release",
        "lexical:1 live",
        "lexical_1 is loaded and passed its probes",
    ):
        wait_until(lambda expected=expected: expected in log_path.read_text())
