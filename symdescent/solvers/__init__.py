"""Methods that minimise a kernel. They are independent of the notation of the cost."""
