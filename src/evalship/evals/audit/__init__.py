"""Whether to believe a judge: people's labels, and how far the judge agrees with them."""
