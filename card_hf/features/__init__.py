"""From texts to the tensors that training reads: surrogates' values, edited twins, token ids and features."""
