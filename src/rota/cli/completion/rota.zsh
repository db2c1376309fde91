#compdef rota
_rota() {
    local -a answer found suffix
    answer=("${(@f)$(${${(Q)words[1]}/#\~\//$HOME/} completion --line "${words[1,CURRENT-1]} $PREFIX" 2>/dev/null)}")
    if [[ $answer[1] == words ]]; then
        found=("${(@)${(@)${(@)answer[2,-1]//\\/\\\\}%$'\t'}/$'\t'/:}")
        [[ $found[1] != *= ]] || suffix=(-S '') # its value comes next
        _describe rota found "${suffix[@]}"
    else
        compset -P '--[^=]#='
        _files
    fi
}
if [[ $funcstack[1] == _rota ]]; then # loaded from fpath
    _rota
else
    (( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
    compdef _rota rota
fi
