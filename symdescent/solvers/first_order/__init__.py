"""First-order methods: update equations, which are both printed and compiled."""
