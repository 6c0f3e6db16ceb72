"""The coordinator, the daemon that tracks workers and contexts, and relays streams and cancels.

All of it runs on one asyncio event loop, and so takes no thread locks. Start at `service.py`.
"""
