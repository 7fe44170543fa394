"""PyPTO on an Ascend card, and with none. Nothing here knows a model."""
