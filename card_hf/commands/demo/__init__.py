"""`demo`: vanilla and CARD on generated pairs."""
