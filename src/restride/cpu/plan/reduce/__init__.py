"""Planning work that first reduces over rows and then maps each element: softmax and its kin."""
