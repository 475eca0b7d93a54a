"""Chats as token ids and a loss mask.

`template` renders the messages as text, and `turns` finds the assistant's turns in that text.
`encoder` joins the two and tokenizes the text, through `pieces` where the tokenizer allows it.
"""
