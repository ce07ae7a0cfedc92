"""What both kinds of attention share: the results, the online softmax and the merge of splits."""
