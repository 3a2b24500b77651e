"""What variants write their loops with: the loop builder, epilogues, register tiles and Winograd's transforms."""
