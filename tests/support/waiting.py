import asyncio


async def eventually(condition):
    """The condition's first true value, for tests that share a loop with what they wait for."""
    async with asyncio.timeout(60):
        while not (value := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return value
