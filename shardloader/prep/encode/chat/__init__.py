"""Chats as token ids and a loss mask.

`messages` reads and checks a record, and `forms` gives it the form that the template takes.
`template` renders it as text, `contents` finds the messages in that text, and `turns` finds what
the assistant says. `encoder` joins these steps and tokenizes the text, through `pieces` or
`spaced_pieces` where the tokenizer allows it.
"""
