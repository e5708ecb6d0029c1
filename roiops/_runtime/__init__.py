"""What every op uses: checks, registration with torch, and the compiled core."""
