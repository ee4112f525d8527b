"""The users' `send` and `recv`.

- `mailbox`: matches messages to receives, by their source and tag.
- `frames`: the messages themselves, in Python or in the C extension.
- `gpu`: arrays that go straight from one GPU to another.

An *envelope* gives a message's tag, shape and dtype. A *frame* is an envelope followed by the data,
if that is short. Longer data is the message's *body*, which follows on its own.
"""
