# Takes command.
"${command[@]}"
