"""DiLoCo (Douillard et al., arXiv:2311.08105) and Streaming DiLoCo (arXiv:2501.18512), apart from any framework.

plan      When a worker contributes, and how it takes the result.
joining   Creating the session, or agreeing with it.
model     What a framework supplies: its tensors' differences, and a way to write them.
replica   One worker's way through the rounds.
place     Where it stands on that way, and how a Run keeps that.
flight    One contribution on its way.
front     The members that users see, which PyTorch's class and JAX's share.
"""
