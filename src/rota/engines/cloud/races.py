"""Runs several coroutines at once, and leaves none of them behind."""

import asyncio
from collections.abc import Coroutine
from typing import TypeVar

T = TypeVar("T")


async def first_of(*works: Coroutine[None, None, T]) -> T:
    """The others are cancelled, and waited for."""
    tasks = list(map(asyncio.create_task, works))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await _cancel(tasks)


async def all_of(*works: Coroutine[None, None, T]) -> list[T]:
    """If one raises, the others are cancelled."""
    tasks = list(map(asyncio.create_task, works))
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def _cancel(tasks: list[asyncio.Task[T]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
