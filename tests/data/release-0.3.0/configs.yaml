plain:
few: --max-num-seqs 2
