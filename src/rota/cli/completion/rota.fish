function __rota_ask
    set -l program (string replace -r '^~/' $HOME/ -- (commandline -opc)[1])
    set -g __rota_answer (command $program completion --line (commandline -cp | string collect) 2>/dev/null)
    test "$__rota_answer[1]" = words
end
complete -c rota -e
complete -c rota -n __rota_ask -f -a '$__rota_answer[2..]'
