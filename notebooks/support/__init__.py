"""What only the book needs: parameters, records, claims, tuning and the studies' recipes."""
