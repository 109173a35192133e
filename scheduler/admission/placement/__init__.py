"""Where and when a waiter starts: offers, holds, and the rule that uses them."""
