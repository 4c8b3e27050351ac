"""`halay demo`: a real model, trained on several ranks."""
