"""The code of mvjax. Its public names are listed in the modules beside this folder."""
