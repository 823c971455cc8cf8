"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from mobius.exporter.server.link import Link

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, link: Link) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("mobius_requests", "Ended requests; 499 is a disconnect", ["status"], registry=registry)
        self.tokens = Counter("mobius_tokens", "Tokens of ended requests", ["kind"], registry=registry)
        self.first = Histogram("mobius_first_token_seconds", "Queueing included", registry=registry, buckets=SECONDS)
        self.whole = Histogram("mobius_request_seconds", "Of complete replies", registry=registry, buckets=SECONDS)
        for name, meaning, read in (
            ("requests_open", "Requests that the server holds", lambda: len(link.tickets)),
            ("requests_running", "Requests in the Engine", lambda: link.load.get("running", 0)),
            ("requests_waiting", "Requests that wait for a slot or for blocks", lambda: link.load.get("waiting", 0)),
            ("blocks_reserved", "Cache blocks that running requests may need", lambda: link.load.get("reserved", 0)),
            ("blocks", "Cache blocks that the server can hand out", lambda: link.limits.get("blocks", 0)),
            ("drafted_tokens", "Tokens since the start that took no step of their own", lambda: link.drafted),
        ):
            Gauge(f"mobius_{name}", meaning, registry=registry).set_function(read)
