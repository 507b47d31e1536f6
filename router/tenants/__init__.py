"""Who a request belongs to: tenants, their keys, and the file that lists them."""
