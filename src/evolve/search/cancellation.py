"""Ends the background tasks of a search."""

import asyncio


async def cancel(*tasks: asyncio.Task[object]) -> None:
    """Cancel the tasks, and wait until they have ended. Their errors are dropped."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
