"""Planning passes that have groups: softmax, quantising, dequantising and anything else that reduces."""
