"""The inner loops of a pass, compiled for this processor's vector registers when first used."""
