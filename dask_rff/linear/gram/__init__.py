"""The one-pass summary `Gram`, and the base of every model that is solved from one."""
