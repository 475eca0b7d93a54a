"""From input files of any format to chunks of rows."""
