import asyncio


async def eventually(condition):
    """Poll `condition` and return its first true value, in tests that share an event loop with what they await."""
    async with asyncio.timeout(60):
        while not (value := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return value
