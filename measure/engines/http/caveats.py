"""Caveats about a server, and about what lies between it and the client."""

from kvfill.measure.caveats import Kind


class ServerKind(Kind):
    ROUTER = (
        "The server's /metrics {fault}, as behind a router. So foreign traffic, an imbalance, "
        "speculation, the cache's use and the fill's time go unseen."
    )
    MISSING_RANKS = (
        "Only {reached} of this deployment's {total} data-parallel ranks got requests. The others "
        "stood idle, so a step that they share is too quick, and the figures are not the whole "
        "deployment's. Repeat --url for each of its front ends."
    )
    OTHER_PASSAGES = (
        "The server's ranks have written different passages, and the prompts are the text of the "
        "first one's. Copy its starter to the other machines, or let them share KVFILL_CACHE."
    )
    SLOW_FRONT_END = (
        "The server's front end is the limit at {points}: at batch {batch}, users see a step of "
        "{seen:.3g} ms, and the engine takes {engine:.3g} ms. Raise --api-server-count, and "
        "leave a processor core free for each of those processes."
    )
    FOREIGN_TRAFFIC = "the server also had foreign traffic: other clients' requests{tokens}"
    UNEVEN_RANKS = "there is an imbalance between the ranks, which {loads}"
    UNEVEN_PACE = (
        "there is an imbalance in pace: requests' mean steps range from {least:.3g} ms to "
        "{most:.3g} ms"
    )
    SLOW_CLIENT = (
        "the {who} is a bottleneck ({busy:.0%} busy, with {late:.0%} of the chunks late), so "
        "percentiles are not the server's"
    )
    BUNCHED_TOKENS = (
        "chunks carried several steps' tokens, so TPOT is the mean, and percentiles are smoothed"
    )
    CONTEXTS_GREW = "contexts had grown by {tokens:.0f} tokens before the last request began"
