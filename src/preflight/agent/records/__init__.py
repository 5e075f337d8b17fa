"""What the agent is asked, and what it answers. Plain dataclasses, which the coordinator validates."""
