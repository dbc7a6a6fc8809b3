from kvfill.plugins import Offer, Request, Strategy, hookimpl


class Nothing(Strategy):
    """Skips the prefill and writes nothing: decode reads whatever the blocks held before."""

    name = "none"
    writes = False

    def offer(self, request: Request) -> Offer:
        return Offer(request.fillable, key=0)


@hookimpl
def kvfill_strategies() -> list[type[Strategy]]:
    return [Nothing]
