_rota() {
    local kind word
    COMPREPLY=()
    {
        read -r kind
        while IFS=$'\t' read -r word _; do
            if [[ $word == *= ]]; then # its value comes next
                compopt -o nospace 2>/dev/null
            elif [[ $COMP_WORDBREAKS == *=* ]]; then # to bash, what follows an = is a word of its own
                word=${word#*=}
            fi
            COMPREPLY+=("$word")
        done
    } < <("${1/#\~\//$HOME/}" completion --line "${COMP_LINE:0:COMP_POINT}" 2>/dev/null)
    [[ $kind == words ]] || compopt -o default 2>/dev/null
}
complete -F _rota rota
