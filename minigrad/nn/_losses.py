from minigrad.nn._layers import CrossEntropyLoss, MSELoss, NLLLoss
