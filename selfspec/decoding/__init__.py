"""The decoding loop and what it needs: sampling, verification, planning and stopping."""
