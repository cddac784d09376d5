"""Sources of web events: JSON generated from a random seed, or the lines of an access log."""

import gzip
import ipaddress
import json
import random
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

HOSTS = ["www.example.com", "shop.example.com", "blog.example.org", "docs.example.net"]
WORDS = "kafka postgres guide pricing search cart images static news about signup release".split()
REFERRERS = ["", "https://search.example/?q={}", "https://www.example.com/{}", "https://news.example/item/{}"]
USER_AGENTS = [
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/131.0.0.0 Safari/537.36",
    "Mozilla/5.0 (iPhone; CPU iPhone OS 18_1 like Mac OS X) AppleWebKit/605.1.15 (KHTML, like Gecko) Mobile/15E148",
    "Mozilla/5.0 (X11; Linux x86_64; rv:133.0) Gecko/20100101 Firefox/133.0",
    "Mozilla/5.0 (compatible; ExampleBot/2.1; +https://bot.example/about.html)",
]


def generate_addresses(address_count: int, rng: random.Random) -> list[str]:
    unique_addresses: dict[str, None] = {}
    while len(unique_addresses) < address_count:
        ip_address = ipaddress.IPv4Address(rng.getrandbits(32))
        if ip_address.is_global and not ip_address.is_multicast:
            unique_addresses[str(ip_address)] = None
    return list(unique_addresses)


def generate_events(event_count: int, *, visitor_count: int = 20_000, random_seed: int = 1) -> Iterator[str]:
    """Yields `event_count` JSON events of about 650 bytes. Each URL ends in the event's sequence number."""
    rng = random.Random(random_seed)
    ip_addresses = generate_addresses(min(visitor_count, event_count), rng)
    start_time = datetime(2026, 3, 4, tzinfo=UTC)
    client_fields = [
        json.dumps(
            {
                "user_agent": user_agent,
                "host": host_name,
                "headers": json.dumps(
                    {
                        "host": host_name,
                        "user-agent": user_agent,
                        "accept": "text/html,application/xhtml+xml,*/*;q=0.8",
                        "accept-encoding": "gzip, br",
                        "accept-language": accept_language,
                        "connection": "keep-alive",
                        "x-forwarded-proto": "https",
                    }
                ),
            }
        )[1:-1]
        for user_agent in USER_AGENTS
        for host_name in HOSTS
        for accept_language in ("en-US,en;q=0.9", "de-DE,de;q=0.8")
    ]
    url_paths = ["/".join(rng.choices(WORDS, k=rng.randint(1, 6))) for _ in range(5000)]
    for event_number in range(event_count):
        referrer_url = rng.choice(REFERRERS).format(rng.choice(url_paths))
        event_time = (start_time + timedelta(microseconds=event_number * 1237)).isoformat(
            timespec="microseconds"
        )[:-6]
        yield (
            f'{{"url": "/{rng.choice(url_paths)}?n={event_number}", "referrer": "{referrer_url}", '
            f'"ip": "{rng.choice(ip_addresses)}", {rng.choice(client_fields)}, "event_time": "{event_time}"}}'
        )


def read_lines(path: Path) -> Iterator[bytes]:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as input_file:
        yield from (line.rstrip(b"\r\n") for line in input_file)
