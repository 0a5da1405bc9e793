"""Whether a user's saved graph is one of ferry's own trainers, and with which flags."""
